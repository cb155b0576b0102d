"""What the server does with images of its own: A2XP's mixer, and the target domain's test."""

from pathlib import Path

import torch

from fl_sim.data.selections import for_evaluation, load_selections
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import create_runner
from fl_sim.models.devices import choose_device
from fl_sim.protocol.checks import check_finite
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import SERVER, Plan
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.server.requests import Request
from fl_sim.training.scoring import save_predictions


class ServerWork:
    def __init__(self, plan: Plan, split_file: Path) -> None:
        torch.set_num_threads(plan.settings.threads)
        # The plan's device may be a cluster's.
        self._runner = create_runner(
            plan.job, choose_device("cpu" if plan.device == "cpu" else "auto")
        )
        self._data = for_evaluation(load_selections(split_file), SERVER)
        self._folder = SharedFolder(split_file.parent).client(SERVER)

    def answer(self, request: Request) -> tuple[ClientResult, Tensors]:
        """As a client would: with a report, and the tensors that it trained."""
        runner, data = (
            self._runner,
            {k: v for k, v in self._data.items() if k in ("train", *request.own_splits)},
        )
        runner.weights.load(request.state.shared, {})
        try:
            if request.kind == "evaluate":
                evaluation, logits = runner.evaluate(SERVER, request.round_info, data)
                if request.round_info.final:
                    save_predictions(self._folder, runner.job, data, logits)
                return ClientResult(client=SERVER, evaluation=evaluation), {}
            loss = runner.train(SERVER, request.round_info, data).trainer.mean_loss
            trained = runner.weights.read(
                runner.weights.sent_by(SERVER, runner.phases[request.round_info.phase])
            )
            check_finite(trained)
        except FloatingPointError as error:
            return ClientResult(client=SERVER, error=str(error), diverged=True), {}
        return ClientResult(client=SERVER, loss=loss), {
            name: t.copy() for name, t in trained.items()
        }

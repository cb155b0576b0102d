"""What the server does with images of its own: A2XP's mixer, and the target domain's test."""

from pathlib import Path

import torch

from fl_sim.data.selections import for_evaluation, load_selections
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import workbench
from fl_sim.models.devices import choose_device
from fl_sim.protocol.checks import check_finite
from fl_sim.protocol.messages import Report
from fl_sim.protocol.plan import SERVER, Plan
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.server.calls import Call
from fl_sim.training.predictions import save_predictions


class OwnWork:
    def __init__(self, plan: Plan, split_file: Path) -> None:
        torch.set_num_threads(plan.settings.threads)
        # The plan's device may be a cluster's.
        self._bench = workbench(plan.job, choose_device("cpu" if plan.device == "cpu" else "auto"))
        self._data = for_evaluation(load_selections(split_file), SERVER)
        self._folder = SharedFolder(split_file.parent).client(SERVER)

    def answer(self, call: Call) -> tuple[Report, Tensors]:
        """As a client would: with a report, and the tensors that it trained."""
        bench, data = (
            self._bench,
            {k: v for k, v in self._data.items() if k in ("train", *call.own_splits)},
        )
        bench.load(call.state.shared, {})
        try:
            if call.kind == "evaluate":
                evaluation, logits = bench.evaluate(SERVER, call.turn, data)
                if call.turn.final:
                    save_predictions(self._folder, bench, data, logits)
                return Report(client=SERVER, evaluation=evaluation), {}
            loss = bench.train(SERVER, call.turn, data)._mean_loss()
            trained = bench.read(bench.sent_by(SERVER, bench.phases[call.turn.phase]))
            check_finite(trained)
        except FloatingPointError as error:
            return Report(client=SERVER, error=str(error), diverged=True), {}
        return Report(client=SERVER, loss=loss), {name: t.copy() for name, t in trained.items()}

"""What the server does with images of its own: A2XP's mixer, and the target domain's test."""

from pathlib import Path

import torch

from fl_sim.data.selections import ClientData, for_evaluation, load_selections
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import create_runner
from fl_sim.models.devices import choose_device
from fl_sim.protocol.checks import check_finite
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import SERVER, Plan, RoundInfo
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.server.requests import Request
from fl_sim.training.scoring import save_predictions


class ServerTrainer:
    """It trains and evaluates on the server's own images, as a client does on the client's."""

    def __init__(self, plan: Plan, split_file: Path) -> None:
        torch.set_num_threads(plan.settings.threads)
        # The plan's device may be a cluster's, which this machine need not have.
        device = choose_device("cpu" if plan.device == "cpu" else "auto")
        self._runner = create_runner(plan.job, device)
        self._data = for_evaluation(load_selections(split_file), SERVER)
        self._folder = SharedFolder(split_file.parent).client(SERVER)

    def answer(self, request: Request) -> tuple[ClientResult, Tensors]:
        """Carry out a request, and return its result with any tensors that were trained."""
        splits = ("train", *request.server_splits)
        data = {split: images for split, images in self._data.items() if split in splits}
        self._runner.weights.load(request.state.shared, {})
        try:
            if request.kind == "evaluate":
                return self._evaluate(request.round_info, data), {}
            return self._train(request.round_info, data)
        except FloatingPointError as error:
            return ClientResult(client=SERVER, error=str(error), diverged=True), {}

    def _evaluate(self, round_info: RoundInfo, data: ClientData) -> ClientResult:
        evaluation, logits = self._runner.evaluate(SERVER, round_info, data)
        if round_info.final:
            save_predictions(self._folder, self._runner.job, data, logits)
        return ClientResult(client=SERVER, evaluation=evaluation)

    def _train(self, round_info: RoundInfo, data: ClientData) -> tuple[ClientResult, Tensors]:
        runner = self._runner
        loss = runner.train(SERVER, round_info, data).trainer.mean_loss
        names = runner.weights.sent_by(SERVER, runner.phases[round_info.phase])
        trained = runner.weights.read(names)
        check_finite(trained)
        copies = {name: tensor.copy() for name, tensor in trained.items()}
        return ClientResult(client=SERVER, loss=loss), copies

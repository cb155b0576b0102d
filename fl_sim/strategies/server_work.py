"""What the server does with images of its own: A2XP's mixer, and the target domain's test."""

import torch

from fl_sim.basics.errors import RunError
from fl_sim.basics.tensor_files import Tensors
from fl_sim.data.selections import load_selections
from fl_sim.messages import check_finite
from fl_sim.methods.workbench import Workbench
from fl_sim.plan import SERVER, Evaluation, Plan, Turn
from fl_sim.runs.folder import RunFolder


class ServerWork:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        torch.set_num_threads(plan.settings.threads)
        self._bench = Workbench(plan.job, torch.device(plan.device))
        self._data = load_selections(folder.split_file)[SERVER]

    def train(self, turn: Turn, shared: Tensors) -> tuple[Tensors, float]:
        """The trained tensors, and the loss."""
        bench = self._bench
        bench.load(shared, {})
        loss = bench.train(SERVER, turn, self._data)._mean_loss()
        trained = bench.read(bench.sent_by(SERVER, bench.phases[turn.phase]))
        try:
            check_finite(trained)
        except ValueError as error:
            raise RunError(f"round {turn.round} failed on the server: {error}.") from error
        return {name: tensor.copy() for name, tensor in trained.items()}, loss

    def evaluate(self, turn: Turn, shared: Tensors, splits: list[str]) -> Evaluation:
        self._bench.load(shared, {})
        return self._bench.evaluate(SERVER, turn, {split: self._data[split] for split in splits})[0]

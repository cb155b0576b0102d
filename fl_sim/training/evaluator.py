"""The evaluator, through which a method logs values of its own on a client's test images."""

from collections.abc import Iterator
from typing import SupportsFloat

import torch
from torch import nn

from fl_sim.training.data_loader import Batch, BatchLoader
from fl_sim.training.logged_values import LoggedValues
from fl_sim.training.scoring import predictions_of


class Evaluator:
    """One client's test images, as `Method.evaluate` receives them.

    Attributes:
        client: The client's name.
        round: The round's number in the run, from 1.
    """

    def __init__(self, client: str, round: int, loader: BatchLoader, logged: LoggedValues) -> None:
        self.client, self.round = client, round
        self._loader, self._logged = loader, logged

    def batches(self) -> Iterator[Batch]:
        """Go through the test images once, in order.

        Yields:
            Pairs of preprocessed images and their labels, on the model's device.
        """
        loader = self._loader.for_training()
        return map(loader.batch, loader.passes())

    @torch.no_grad()
    def score(self, model: nn.Module) -> float:
        """Score a model as the run scores a client's.

        Args:
            model: A module or a function that maps images to logits.

        Returns:
            The task's headline score on the test images, such as the accuracy in percent.
        """
        loader = self._loader
        outputs = loader.kept_outputs(model, None)
        predictions = predictions_of(loader.job, loader.selection, outputs)
        value = loader.task.headline.value(predictions)
        return float("nan") if value is None else value

    def log(self, name: str, value: SupportsFloat) -> None:
        """Report a value as `eval/NAME`, averaged over its calls and then over the clients.

        Args:
            name: Up to 64 characters. A method may use 32 names.
            value: A number, or a tensor of one.
        """
        self._logged.add(name, value)

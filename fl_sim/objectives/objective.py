"""What an objective is. Its modules load no PyTorch, since the server reads them too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.objectives import tallies
from fl_sim.protocol.plan import Scores
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from torch import Tensor


class Objective(ABC):
    score_names: ClassVar[tuple[str, ...]] = (
        "accuracy",
        "loss",
        "balanced_accuracy",
        "macro_f1",
        "auc",
    )
    """With `accuracy` among them, which is the headline."""

    @abstractmethod
    def guessing_loss(self, classes: int) -> float: ...

    @abstractmethod
    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def balancing_weights(self, targets: np.ndarray, classes: int) -> np.ndarray:
        """For each class, the weight that makes all count alike in these images."""

    @abstractmethod
    def loss(self, logits: "Tensor", targets: "Tensor", weights: "Tensor | None") -> "Tensor":
        """A batch's mean, with any weights for the classes. Every method trains on it."""

    @abstractmethod
    def score(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        """Computed where the images are, so that only these few numbers travel."""

    @abstractmethod
    def sum_shapes(self, classes: int) -> dict[str, tuple[int, ...]]:
        """They never depend on the number of images. Empty if there are too many classes."""

    def sums(self, logits: np.ndarray, targets: np.ndarray, patients: np.ndarray) -> Counts:
        """Counts that add up over clients, and hold no one image's result."""
        return tallies.tally(logits, targets, patients)

    @abstractmethod
    def overall(self, sums: Counts, classes: Sequence[str]) -> dict[str, Any]:
        """The scores of all those images together."""

    @abstractmethod
    def probabilities(self, logits: "Tensor") -> "Tensor": ...

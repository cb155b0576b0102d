"""What an objective is. Its modules load no PyTorch, since the server reads them too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.protocol.plan import Scores

if TYPE_CHECKING:
    from torch import Tensor


class Objective(ABC):
    score_names: ClassVar[tuple[str, ...]]
    """With `accuracy` among them, which is the headline."""

    @abstractmethod
    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """A batch's mean. Every method trains on it."""

    @abstractmethod
    def score(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        """Computed where the images are, so that only these few numbers travel."""

    @abstractmethod
    def probabilities(self, logits: "Tensor") -> "Tensor": ...

"""FedBABU, which trains only the body."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from fl_sim.methods.fedavg_ft import FedAvgFineTuned
from fl_sim.models.layers import layer_names


@dataclass(frozen=True)
class FedBABU(FedAvgFineTuned):
    """FedBABU (Oh et al., 2022): the body trains against a fixed random head.

    The body is shared. The head is frozen, and is fine-tuned only in the copy that is evaluated.
    """

    finetune: Literal["head", "all"] = "head"

    def frozen(self, model: nn.Module) -> set[str]:
        return layer_names(model, "head")

from dataclasses import dataclass
from typing import Literal

from torch import nn

from fl_sim.methods.fedavg_ft import FedAvgFineTuned
from fl_sim.models.layers import layer_names


@dataclass(frozen=True)
class FedBABU(FedAvgFineTuned):
    """The body trains against a fixed random head, tuned only for evaluation (Oh et al., 2022)."""

    finetune: Literal["head", "all"] = "head"

    def frozen(self, model: nn.Module) -> set[str]:
        return layer_names(model, "head")

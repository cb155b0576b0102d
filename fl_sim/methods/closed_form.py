"""A closed-form head on a frozen network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.models.layers import body_names
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import Outline, Phase


@dataclass(frozen=True)
class ClosedForm(ClosedFormHead, Method):
    """A frozen network under the head that `head-init closed-form` solves for, with no training.

    Clients share sums of their features, and the server solves for one head. Nothing is private.
    """

    allowed_speedups = SPEEDUPS
    supports_dp = True

    default_settings: ClassVar[Mapping[str, Any]] = {"head_init": "closed-form"}

    def frozen(self, model: nn.Module) -> set[str]:
        return body_names(model)

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        return []

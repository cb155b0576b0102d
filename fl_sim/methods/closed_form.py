from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from fl_sim.aggregation.closed_form import HeadRule
from fl_sim.models.layers import body_names
from fl_sim.settings.fields import Settings
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import Outline, Phase
from fl_sim.utils.errors import InputError


@dataclass(frozen=True)
class ClosedForm(HeadRule, Method):
    """A frozen network under the head that `head-init closed-form` solves for, and no training."""

    allowed_speedups = SPEEDUPS

    _defaults: ClassVar[Mapping[str, Any]] = {"head_init": "closed-form"}

    def _check(self, settings: Settings) -> None:
        if self.rule == "ridge" and settings.is_multi_label and not settings.epsilon:
            raise InputError("rule=ridge is for one class to an image, not for task multi-label.")

    def frozen(self, model: nn.Module) -> set[str]:
        return body_names(model)

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        return []

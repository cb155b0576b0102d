"""Partial personalization, by kind of layer."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field
from torch import nn

from fl_sim.models.layers import layer_names
from fl_sim.training.method import SPEEDUPS, Method


def _as_list(kinds: object) -> object:
    return re.findall(r"[^\s,+]+", kinds) if isinstance(kinds, str) else kinds


@dataclass(frozen=True)
class Partial(Method):
    """Partial personalization, as in the study of layers in FedPerfix (Sun et al., 2023).

    The kinds of layer in `layers` are private, and the rest is shared.
    """

    layers: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_as_list)] = ("head",)

    allowed_speedups = SPEEDUPS
    supports_dp = True

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, *self.layers)

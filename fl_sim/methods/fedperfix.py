from collections import OrderedDict
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import nn

from fl_sim.models.layers import layer_names, names_of
from fl_sim.models.prefix import PrefixMode, adapters, add_prefixes
from fl_sim.settings.fields import Count, Real
from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class PrefixMethod(Method):
    """What FedPerfix and its ablation share: all but the adapter's form."""

    scale: Annotated[Real, Field(ge=0)] = 1.5
    depth: Count | None = None
    prefix: PrefixMode = "add"

    allowed_speedups = SPEEDUPS

    def adapter(self, width: int, prefixes_width: int) -> nn.Module:
        raise NotImplementedError

    def build(self, model: nn.Module) -> nn.Module:
        return add_prefixes(model, self.adapter, self.scale, self.prefix, self.depth)

    def private(self, model: nn.Module) -> set[str]:
        return names_of(model, adapters(model)) | layer_names(model, "final-norm", "head")


@dataclass(frozen=True)
class FedPerfix(PrefixMethod):
    """A shared ViT, with private prefix adapters and a private head (Sun et al., 2023)."""

    hidden: Annotated[Count, Field(le=65536)] = 256

    def adapter(self, width: int, prefixes_width: int) -> nn.Module:
        down, up = nn.Linear(width, self.hidden), nn.Linear(self.hidden, prefixes_width)
        return nn.Sequential(OrderedDict(down=down, tanh=nn.Tanh(), up=up))

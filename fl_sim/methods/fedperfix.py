from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field
from torch import nn
from torch.optim import Optimizer

from fl_sim.models.layers import layer_names, names_of
from fl_sim.models.prefix import PrefixMode, adapters, add_prefixes
from fl_sim.settings.values import Count, Positive, Real
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import Outline
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class PrefixMethod(Method):
    """What FedPerfix and its ablation share: all but the adapter's form."""

    scale: Annotated[Real, Field(ge=0)] = 1.5
    depth: Count | None = None
    prefix: PrefixMode = "add"

    allowed_speedups = SPEEDUPS
    supports_dp = True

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
    init: Literal["random", "zero"] | None = None
    """Of W_up. Zero starts as the network itself, and is the default under a closed-form head."""
    adapter_lr: Positive | None = None
    """For the private tensors, which can take a far higher rate than a pretrained backbone."""

    def adapter(self, width: int, prefixes_width: int) -> nn.Module:
        down, up = nn.Linear(width, self.hidden), nn.Linear(self.hidden, prefixes_width)
        for parameter in up.parameters() if self.init == "zero" else ():
            nn.init.zeros_(parameter)
        return nn.Sequential(OrderedDict(down=down, tanh=nn.Tanh(), up=up))

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        def at_two_rates(parameters: list[nn.Parameter]) -> Optimizer:
            own = names_of(model, adapters(model)) | self.private(model)
            fast = {id(model.get_parameter(name)) for name in own}
            return trainer.optimizer(
                {"params": [one], "lr": self.adapter_lr if id(one) in fast else trainer.lr}
                for one in parameters
            )

        trainer.fit(model, optimizer=at_two_rates if self.adapter_lr else None)

    def build_for_run(self, network: nn.Module, run: Outline, pretrained: bool) -> nn.Module:
        starts_plain = self.init is None and run.settings.head_init == "closed-form"
        return (replace(self, init="zero") if starts_plain else self).build(network)

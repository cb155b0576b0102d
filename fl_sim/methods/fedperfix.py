"""FedPerfix, which personalizes a ViT's attention with prefixes."""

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
    """The base of FedPerfix and its ablation, which differ only in the adapter's form."""

    scale: Annotated[Real, Field(ge=0)] = 1.5
    """The factor by which the prefixes are multiplied."""
    depth: Count | None = None
    """How many of the last attention layers get an adapter. By default, all do."""
    prefix: PrefixMode = "add"
    """Whether prefixes are added to the keys and values, or are extra keys and values."""

    allowed_speedups = SPEEDUPS
    segmentation = True
    shares_only_backbone = True
    supports_dp = True

    def adapter(self, width: int, prefixes_width: int) -> nn.Module:
        """Make the module that maps a layer's input to its key and value prefixes."""
        raise NotImplementedError

    def build(self, model: nn.Module) -> nn.Module:
        return add_prefixes(model, self.adapter, self.scale, self.prefix, self.depth)

    def private(self, model: nn.Module) -> set[str]:
        return names_of(model, adapters(model)) | layer_names(model, "final-norm", "head")


@dataclass(frozen=True)
class FedPerfix(PrefixMethod):
    """FedPerfix (Sun et al., 2023): an adapter makes prefixes for each attention layer.

    The adapters, the final norm and the head are private. The rest of the ViT is shared.
    """

    hidden: Annotated[Count, Field(le=65536)] = 256
    """The width of an adapter's bottleneck."""
    init: Literal["random", "zero"] | None = None
    """How W_up starts. Zero leaves the network as it is: the default under a closed-form head."""
    adapter_lr: Positive | None = None
    """A rate for the adapters and private tensors, which can be far above a backbone's."""

    def adapter(self, width: int, prefixes_width: int) -> nn.Module:
        down = nn.Linear(width, self.hidden)
        up = nn.Linear(self.hidden, prefixes_width)
        if self.init == "zero":
            nn.init.zeros_(up.weight)
            nn.init.zeros_(up.bias)
        return nn.Sequential(OrderedDict(down=down, tanh=nn.Tanh(), up=up))

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        def at_two_rates(parameters: list[nn.Parameter]) -> Optimizer:
            names = names_of(model, adapters(model)) | self.private(model)
            fast = {id(model.get_parameter(name)) for name in names}
            return trainer.optimizer(
                {
                    "params": [parameter],
                    "lr": self.adapter_lr if id(parameter) in fast else trainer.lr,
                }
                for parameter in parameters
            )

        trainer.fit(model, optimizer=at_two_rates if self.adapter_lr else None)

    def build_for_run(self, network: nn.Module, run: Outline, pretrained: bool) -> nn.Module:
        if self.init is None and run.settings.head_init == "closed-form":
            return replace(self, init="zero").build(network)
        return self.build(network)

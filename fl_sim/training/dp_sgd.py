"""What a round under `epsilon` does and costs, and which models it can train."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from timm.layers import LayerNorm, LayerScale
from timm.models import VisionTransformer
from torch import nn

from fl_sim.models.layers import BATCH_NORMS, layer_names, names_of
from fl_sim.models.lora import LoraLinear
from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.plan import TensorSpec
from fl_sim.protocol.privacy import Mechanism
from fl_sim.utils.errors import InputError

_LAYERS = (nn.Linear, LoraLinear, nn.Conv2d, nn.LayerNorm, LayerNorm, LayerScale)


@dataclass
class DpSgd:
    """One client's, for one round."""

    stream: Stream
    units: np.ndarray
    """Each training image's, numbered from 0."""
    cost: Mechanism
    clip: float
    stated_units: int
    """The number of units as the server knows it, which sets the rate and the divisor."""
    images_per_pass: int
    steps_taken: int = 0
    non_finite: int = 0
    """How often an output or a gradient was not finite, and so counted as zero."""

    @property
    def multiplier(self) -> float:
        return self.cost.noise

    @property
    def expected_units(self) -> float:
        return self.cost.rate * self.stated_units

    @property
    def steps_per_epoch(self) -> int:
        return round(1 / self.cost.rate)

    def count_step(self) -> None:
        self.steps_taken += 1
        if self.steps_taken > self.cost.steps:
            raise RuntimeError("the method takes more steps than its budget accounts for")


def token_names(model: nn.Module) -> set[str]:
    """A ViT's class token and positions belong to no layer, so Opacus has no hook for them."""
    own = model.parameters(recurse=False) if isinstance(model, VisionTransformer) else ()
    return names_of(model, own)


def require_hookable(model: nn.Module, specs: Mapping[str, TensorSpec]) -> None:
    trained = {n for n, s in specs.items() if s.role != "frozen" and s.kind == "parameter"}
    for reason in _against(model, trained):
        raise InputError(f"`epsilon` cannot be guaranteed: {reason}")


def _against(model: nn.Module, trained: set[str]) -> Iterable[str]:
    remedy = "Choose a ViT, or train only the head, with closed-form or linear-probe."
    for layer in model.modules():
        is_batch_norm = isinstance(layer, BATCH_NORMS)
        if is_batch_norm and (layer.running_mean is None or names_of(model, [layer]) & trained):
            yield f"BatchNorm's statistics mix the images, without noise. {remedy}"
    if not isinstance(model, VisionTransformer) and trained - layer_names(model, "head"):
        yield f"the network is no plain ViT, so its body cannot be trained. {remedy}"
    for name in sorted(trained):
        if type(layer := model.get_submodule(name.rpartition(".")[0])) not in _LAYERS:
            yield f"there is no gradient by image for {name}, a {type(layer).__name__}. {remedy}"

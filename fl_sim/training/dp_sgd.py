"""The state of a round of DP-SGD, and the check of which models it can train."""

from collections.abc import Iterator, Mapping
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

_SUPPORTED_LAYERS = (
    nn.Linear,
    LoraLinear,
    nn.Conv2d,
    nn.GroupNorm,
    nn.LayerNorm,
    LayerNorm,
    LayerScale,
)


@dataclass
class DpSgd:
    """The parameters and counters of one client's DP-SGD, for one round."""

    stream: Stream
    units: np.ndarray
    """The privacy unit of each training image, numbered from 0: its patient, or else itself."""
    cost: Mechanism
    clip: float
    stated_units: int
    """The number of units as the server knows it, which sets the sampling rate and the divisor."""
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
    """Name a ViT's class token and positions, which are in no layer that Opacus can hook."""
    if not isinstance(model, VisionTransformer):
        return set()
    return names_of(model, model.parameters(recurse=False))


def check_dp_support(model: nn.Module, specs: Mapping[str, TensorSpec]) -> None:
    """Raise an InputError unless every trained tensor can have a per-sample gradient."""
    trained = {
        name for name, spec in specs.items() if spec.role != "frozen" and spec.kind == "parameter"
    }
    obstacle = next(_obstacles(model, trained), None)
    if obstacle:
        raise InputError(f"`epsilon` cannot be guaranteed: {obstacle}")


def _obstacles(model: nn.Module, trained: set[str]) -> Iterator[str]:
    remedy = "Choose a ViT, or train only the head, with closed-form or linear-probe."
    for layer in model.modules():
        is_batch_norm = isinstance(layer, BATCH_NORMS)
        if is_batch_norm and (layer.running_mean is None or names_of(model, [layer]) & trained):
            yield f"BatchNorm's statistics mix the images, without noise. {remedy}"
    if not isinstance(model, VisionTransformer) and trained - layer_names(model, "head"):
        yield f"the network is no plain ViT, so its body cannot be trained. {remedy}"
    for name in sorted(trained):
        layer = model.get_submodule(name.rpartition(".")[0])
        if type(layer) not in _SUPPORTED_LAYERS:
            yield f"there is no per-sample gradient for {name}, a {type(layer).__name__}. {remedy}"

"""The phases that A2XP and meta-prompt share: train a head, and then visual prompts.

A prompt is a learned border that is added to the image. A2XP calls each domain's prompt an expert.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import nn

from fl_sim.methods.expert_phases import experts_phase, head_phase
from fl_sim.methods.linear_probe import PROBE_LR, PROBE_ROUNDS
from fl_sim.models.layers import layer_names, names_of
from fl_sim.models.prompts import PromptedNetwork
from fl_sim.models.weights import read_weights
from fl_sim.settings.values import Count, FractionBelowOne, Positive
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import InternalPhase
from fl_sim.utils.errors import InputError

INITIAL_SCALE = 0.03


def _check_init(init: str) -> str:
    if init not in ("zero", "uniform", "normal") and not init.endswith(".safetensors"):
        raise ValueError("should be zero, uniform, normal or a meta prompt's .safetensors file")
    return init


@dataclass(frozen=True)
class Prompting(Method):
    """The base of the methods that train visual prompts for a frozen network."""

    width: Count | None = None
    """The width of the prompt's border, in pixels. By default, 30 for an image of 224."""
    init: Annotated[str, AfterValidator(_check_init)] = "zero"
    """How prompts start: zero, uniform, normal, or the path of a meta prompt."""
    head_rounds: Count = PROBE_ROUNDS
    head_lr: Positive = PROBE_LR
    """The rounds and the learning rate of the first phase, which trains only the head."""
    expert_steps: Count = 40
    """The SGD steps that a client takes on its prompt in each round."""
    expert_lr: Positive = 1.0
    expert_momentum: FractionBelowOne = 0.9

    allowed_speedups = SPEEDUPS
    supports_secure_aggregation = False

    def frozen(self, model: nn.Module) -> set[str]:
        return names_of(model, [model.network]) - layer_names(model, "head")

    @torch.no_grad()
    def initialize_shared(self, model: nn.Module) -> None:
        assert isinstance(model, PromptedNetwork)
        for expert in model.experts:
            if self.init == "uniform":
                expert.uniform_(-INITIAL_SCALE, INITIAL_SCALE)
            elif self.init == "normal":
                expert.normal_(0, INITIAL_SCALE)
            elif self.init != "zero":
                expert.copy_(_read_meta_prompt(Path(self.init), len(expert)))

    def plan_head_phase(self, model: PromptedNetwork) -> InternalPhase:
        return head_phase(model, self.head_rounds, self.head_lr)

    def plan_prompt_phase(
        self, model: PromptedNetwork, name: str, rounds: int, expert_of: Callable[[str], int]
    ) -> InternalPhase:
        sgd = partial(torch.optim.SGD, lr=self.expert_lr, momentum=self.expert_momentum)
        return experts_phase(model, name, rounds, expert_of, self.expert_steps, sgd)


def _read_meta_prompt(path: Path, size: int) -> torch.Tensor:
    stored = read_weights(path)
    has_one_prompt = "experts.0" in stored and "experts.1" not in stored
    if not has_one_prompt:
        raise InputError(
            f"{path} is not the shared.safetensors of a run of the method meta-prompt."
        )
    if stored["experts.0"].shape != (size,):
        raise InputError(
            f"the meta prompt {path} has {stored['experts.0'].numel():,} numbers, and this run's "
            f"prompts have {size:,}. Train it with the same `image-size` and `width`."
        )
    return stored["experts.0"]

"""What a model's name tells. Only timm's own names load timm, so that checking data is quick."""

import re
from typing import TYPE_CHECKING

from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError, suggestion

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

MINI = "vit_mini"
MINI_MOST_SIDE = 32
_OWN_MOST_SIDE = 224


def is_own(model: str) -> bool:
    return re.fullmatch(r"(?!hf_hub:)[\w.]+:[\w.<>]+", model) is not None


def timm_config(name: str) -> "PretrainedCfg":
    import timm

    if not timm.is_model(name):
        raise InputError(f"unknown model '{name}'. {suggestion(name, [MINI, *timm.list_models()])}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"unknown model '{name}': {error}") from error


def fixed_side(settings: Settings) -> int | None:
    """The side of the model's input, or None if the data decides it."""
    if settings.image_size or settings.model == MINI or is_own(settings.model):
        return settings.image_size
    return timm_config(settings.model).input_size[-1]


def most_side(settings: Settings) -> int:
    """If the data decides it."""
    return MINI_MOST_SIDE if settings.model == MINI else _OWN_MOST_SIDE

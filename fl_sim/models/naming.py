"""What a model's name says about it.

timm is imported only for its own names, so that checking data stays quick.
"""

import re
from typing import TYPE_CHECKING

from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError, suggestion

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

MINI = "vit_mini"
MINI_MAX_IMAGE_SIZE = 32
_OWN_MAX_IMAGE_SIZE = 224


def is_own(model: str) -> bool:
    """Say whether a name is a user's `module:function`, and not one of timm's."""
    return re.fullmatch(r"(?!hf_hub:)[\w.]+:[\w.<>]+", model) is not None


def timm_config(name: str) -> "PretrainedCfg":
    import timm

    if not timm.is_model(name):
        raise InputError(f"unknown model '{name}'. {suggestion(name, [MINI, *timm.list_models()])}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"unknown model '{name}': {error}") from error


def fixed_image_size(settings: Settings) -> int | None:
    """Return the image size that the model takes, or None if the data decides it."""
    if settings.image_size or settings.model == MINI or is_own(settings.model):
        return settings.image_size
    return timm_config(settings.model).input_size[-1]


def max_image_size(settings: Settings) -> int:
    """Return the largest image size that the data may decide on."""
    return MINI_MAX_IMAGE_SIZE if settings.model == MINI else _OWN_MAX_IMAGE_SIZE

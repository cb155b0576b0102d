"""From the settings that were given to those that a run uses."""

import logging
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fl_sim.aggregation.aggregator import Aggregator
from fl_sim.aggregation.registry import AGGREGATORS, aggregators
from fl_sim.compat import FORMER_DEFAULTS, kept_defaults
from fl_sim.methods.registry import METHODS, methods
from fl_sim.models import own_network
from fl_sim.models.configurations import brought_settings
from fl_sim.models.factory import model_implied_by
from fl_sim.models.locations import file_in_folder
from fl_sim.models.naming import is_own
from fl_sim.privacy.validation import require_sound_settings
from fl_sim.runs.folder import RunFolder
from fl_sim.settings.fields import RawSettings, Settings, consistent, validate
from fl_sim.settings.identity import default_out
from fl_sim.settings.layers import normalize
from fl_sim.settings.spelling import describe_invalid
from fl_sim.settings.values import is_pickle, is_weights_path
from fl_sim.tasks.registry import task_for
from fl_sim.training.method import Method
from fl_sim.utils.errors import InputError
from fl_sim.utils.imports import require_extra

_VAL_FRACTION = 0.1
# They change no shape, so another `model` would load the weights without them, and be wrong.
_UNSEEN = ("num_heads", "act_layer", "norm_eps", "antialias_positions")
_HUB_PREFIX = re.compile(r"^hf[-_]hub:")


def resolve(given: Settings) -> Settings:
    """With the defaults that depend on other settings filled in."""
    here = str(Path.cwd())
    given = _without_hub_prefix(given)
    if is_own(given.model):
        _check_own_network(given)
        own_network.look_in(here)
    if given.tensorboard:
        require_extra("tensorboard", "tensorboard")
    method = methods.create(given, here)
    task = task_for(given)
    task.check_method(method, given)
    defaults = task.default_settings() | _method_defaults(method, given)
    if model := model_implied_by(given.weights):
        defaults["model"] = model
    if given.patience or (given.starts_in_closed_form and not given.epsilon):
        defaults.setdefault("val_fraction", _VAL_FRACTION)
    unset = {key: value for key, value in defaults.items() if key not in given.model_fields_set}
    settings = _with_privacy(given.model_copy(update=unset))
    task.check_settings(consistent(settings))
    method.check_settings(settings)
    settings = _as_it_began(
        aggregators.with_default_arguments(methods.with_default_arguments(settings), here), given
    )
    rule = aggregators.find(settings)
    if rule.update is Aggregator.update and not aggregators.is_built_in(settings):
        raise InputError(
            f"the aggregator {settings.aggregator} defines no `update`, so it would be the mean."
        )
    for remark in methods.create(settings).argument_warnings(given.method_args):
        logging.getLogger("fl_sim").warning("%s", remark)
    # Before the weights are asked, so that the folder does not depend on the network being up.
    settings = settings.model_copy(update={"out": settings.out or str(default_out(settings))})
    begun = RunFolder(Path(settings.out)).begun_plan()
    earlier = begun.settings if begun else None
    settings = _with_its_dicom_decoding(settings, earlier)
    return _as_the_weights_say(settings, given, earlier) if settings.weights else settings


def _method_defaults(method: Method, given: Settings) -> RawSettings:
    """Check a method's `default_settings` as though a user had given them."""
    if not method.default_settings:
        return {}
    try:
        defaults = normalize(dict(method.default_settings), Path.cwd())
        checked = Settings(**defaults)
    except (InputError, ValidationError) as error:
        cause = describe_invalid(error) if isinstance(error, ValidationError) else error
        raise InputError(f"the default_settings of {given.method}: {cause}") from error
    return {key: getattr(checked, key) for key in defaults}


def _with_privacy(settings: Settings) -> Settings:
    require_sound_settings(settings, METHODS, AGGREGATORS)
    if settings.epsilon and settings.method == "closed-form":
        settings = settings.model_copy(
            update={"method_args": settings.method_args | {"rule": "ridge"}}
        )
    return settings.model_copy(update={"quorum": 1.0}) if settings.uses_secagg else settings


def _with_its_dicom_decoding(settings: Settings, earlier: Settings | None) -> Settings:
    kept = earlier.dicom_decoding if earlier else "standard"
    is_kept = settings.dicom_decoding in (None, kept or "linear")
    return settings.model_copy(update={"dicom_decoding": kept}) if is_kept else settings


def _check_own_network(given: Settings) -> None:
    if given.federation:
        raise InputError(
            f"the model {given.model} is for simulation: a real site calls no function that the "
            "server names. There, wrap a timm network in a method's `build`."
        )
    if given.weights:
        raise InputError(
            f"`weights` is for timm's networks. Have {given.model} load its own, and set `mean` "
            "and `std`."
        )


def _without_hub_prefix(given: Settings) -> Settings:
    """timm writes a repository as hf-hub:NAME, in the place of a model."""
    if (name := _HUB_PREFIX.sub("", given.model)) != given.model:
        kept = {key: getattr(given, key) for key in given.model_fields_set - {"model"}}
        if is_weights_path(given.weights):
            raise InputError(
                f"model = {given.model} brings its own weights. Leave out one of the two."
            )
        given = validate(kept | {"weights": name})  # in the place of a preset's
    return given.model_copy(update={"weights": _HUB_PREFIX.sub("", given.weights)})


def _as_the_weights_say(settings: Settings, given: Settings, earlier: Settings | None) -> Settings:
    brought = RawSettings()
    # A run that began without the weights' configuration keeps the values that it trained with.
    if not earlier or earlier.mean or "norm_eps" in earlier.model_args:
        brought = brought_settings(settings)
    if "model" in given.model_fields_set and not _is_same_network(
        brought.get("model", ""), given.model
    ):
        arguments = (
            brought.get("model_args", {}) if given.model.startswith(("vit_", "deit")) else {}
        )
        brought = {key: brought[key] for key in ("mean", "std", "interpolation") if key in brought}
        brought["model_args"] = {key: arguments[key] for key in _UNSEEN if key in arguments}
    if brought:
        try:
            checked = validate(brought)
        except InputError as error:
            raise InputError(f"the configuration of {settings.weights}: {error}") from error
        update = {key: getattr(checked, key) for key in brought.keys() - given.model_fields_set}
        update["model_args"] = checked.model_args | given.model_args
        settings = settings.model_copy(update=update)
    if Path(settings.weights).is_absolute() and Path(settings.weights).is_dir():
        file = file_in_folder(Path(settings.weights))  # which sites then look for by name
        settings = settings.model_copy(update={"weights": str(file)})
    if settings.federation and is_pickle(settings.weights):
        raise InputError(
            f"a site never loads a pickle that the server names, as {settings.weights} is.\n"
            "Save its tensors with safetensors.torch.save_file, and give each site that file."
        )
    return settings


def defaults_kept_in(folder: RunFolder) -> dict[str, Any]:
    return kept_defaults(plan) if (plan := folder.begun_plan()) else {}


def _as_it_began(settings: Settings, given: Settings) -> Settings:
    """With a method's former defaults, if this command began a run when they held."""
    changed = FORMER_DEFAULTS.get(settings.method, {})
    former = {name: value for name, value in changed.items() if name not in given.method_args}
    then = settings.model_copy(update={"method_args": settings.method_args | former})
    kept = former and defaults_kept_in(RunFolder(Path(then.out or default_out(then))))
    return then if kept == former else settings


def _is_same_network(one: str, other: str) -> bool:
    """After a dot, a timm name says which weights."""
    return one.partition(".")[0] == other.partition(".")[0]

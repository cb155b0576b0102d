"""Resolving settings: filling in the defaults that depend on the task, method and weights."""

import logging
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fl_sim import compat
from fl_sim.aggregation.aggregator import Aggregator
from fl_sim.aggregation.registry import AGGREGATORS, aggregators
from fl_sim.data.augmentation import own_function
from fl_sim.methods.registry import METHODS, methods
from fl_sim.models import own_network
from fl_sim.models.configurations import settings_from_weights
from fl_sim.models.factory import model_implied_by
from fl_sim.models.locations import file_in_folder
from fl_sim.models.naming import is_own
from fl_sim.privacy.validation import require_sound_settings
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.earlier_model import with_earlier_settings
from fl_sim.server.client_sampler import client_samplers
from fl_sim.settings.fields import RawSettings, Settings, consistent, validate
from fl_sim.settings.identity import default_out
from fl_sim.settings.layers import normalize
from fl_sim.settings.spelling import describe_invalid
from fl_sim.settings.values import is_pickle, is_weights_path
from fl_sim.tasks.registry import task_for
from fl_sim.training.method import Method
from fl_sim.utils.errors import InputError
from fl_sim.utils.imports import require_extra

log = logging.getLogger("fl_sim")

_VAL_FRACTION = 0.1
_BACKBONE_LR = 2e-5
# These change no shape, so another `model` would load the weights without them, and be wrong.
_SHAPELESS_VIT_ARGUMENTS = ("num_heads", "act_layer", "norm_eps", "antialias_positions")
_HUB_PREFIX = re.compile(r"^hf[-_]hub:")


def resolve(given: Settings) -> Settings:
    """Check the settings, and fill in the defaults that depend on other settings."""
    working_folder = str(Path.cwd())
    typed_arguments = given.method_args
    given = with_earlier_settings(_without_hub_prefix(given))
    if is_own(given.model):
        _check_own_network(given)
        own_network.add_import_root(working_folder)
    if given.own_augmentation:
        _check_own_augmentation(given, working_folder)
    client_samplers.create(given, working_folder)
    if given.tensorboard:
        require_extra("tensorboard", "tensorboard")
    method = methods.create(given, working_folder)
    task = task_for(given)
    task.check_method(method, given)
    settings = _with_privacy(_with_defaults(given, method))
    task.check_settings(consistent(settings))
    method.check_settings(settings)
    if settings.pooling == "attention":
        _check_attention(settings, method)
    if settings.backbone_lr == 0 and method.shares_only_backbone:
        raise InputError(
            f"{settings.method} shares only the backbone, and backbone-lr = 0 freezes it."
        )
    settings = aggregators.with_default_arguments(
        methods.with_default_arguments(settings), working_folder
    )
    settings = _with_former_defaults(settings, given)
    _check_aggregator(settings)
    for warning in methods.create(settings).argument_warnings(typed_arguments):
        log.warning("%s", warning)
    # The folder is named before the weights' configuration is read, which may need the network.
    settings = settings.model_copy(update={"out": settings.out or str(default_out(settings))})
    earlier_plan = RunFolder(Path(settings.out)).resumable_plan()
    earlier = earlier_plan.settings if earlier_plan else None
    settings = compat.keep_dicom_decoding(settings, earlier)
    if not settings.weights:
        return settings
    if not earlier or compat.began_with_weights_configuration(earlier):
        settings = _with_weights_configuration(settings, given, earlier)
    return _with_weights_file(settings)


def _with_defaults(given: Settings, method: Method) -> Settings:
    """Fill in what was not given from the task, the method and the name of the weights."""
    task = task_for(given)
    defaults = task.default_settings() | _method_defaults(method, given)
    if not task.has_closed_form_head:
        defaults.pop("head_init", None)
    if task.freezes_backbone and (given.weights or given.init_from):
        defaults.setdefault("backbone_lr", _BACKBONE_LR if method.shares_only_backbone else 0.0)
    if given.pooling == "attention":
        defaults["backbone_lr"] = 0.0
    implied_model = model_implied_by(given.weights)
    if implied_model:
        defaults["model"] = implied_model
    if given.patience or (given.starts_in_closed_form and not given.epsilon):
        defaults.setdefault("val_fraction", _VAL_FRACTION)
    unset = {key: value for key, value in defaults.items() if key not in given.model_fields_set}
    if given.classes:
        unset["classes"] = task.complete_classes(given.classes)
    return given.model_copy(update=unset)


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
    """Check the privacy settings, and apply the values that they require."""
    require_sound_settings(settings, METHODS, AGGREGATORS)
    if settings.epsilon and settings.method == "closed-form":
        settings = settings.model_copy(
            update={"method_args": settings.method_args | {"rule": "ridge"}}
        )
    return settings.model_copy(update={"quorum": 1.0}) if settings.uses_secagg else settings


def _check_attention(settings: Settings, method: Method) -> None:
    remedies = []
    if not method.supports_attention:
        remedies.append("give `--method fedavg`, or fedprox or linear-probe")
    if settings.starts_in_closed_form:
        remedies.append("give `--head-init random`")
    if settings.backbone_lr:
        remedies.append("leave out `backbone-lr`")
    if remedies:
        raise InputError(
            "pooling = attention trains a head on frozen features, by gradient steps. So "
            f"{', and '.join(remedies)}."
        )


def _check_aggregator(settings: Settings) -> None:
    aggregator = aggregators.find(settings)
    is_mean = (
        aggregator.update is Aggregator.update and not aggregators.create(settings).personalizes
    )
    if is_mean and not aggregators.is_built_in(settings):
        raise InputError(
            f"the aggregator {settings.aggregator} defines no `update`, so it would be the mean."
        )


def _check_own_augmentation(given: Settings, working_folder: str) -> None:
    if given.federation:
        raise InputError(
            f"augment '{given.own_augmentation}' is for simulation: a real site calls no function "
            "that the server names. There, change the batches in a method's `train`."
        )
    own_function(given.own_augmentation, working_folder)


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
    """Convert timm's way to name a repository, `model = hf-hub:NAME`, to `weights = NAME`."""
    name = _HUB_PREFIX.sub("", given.model)
    if name != given.model:
        kept = {key: getattr(given, key) for key in given.model_fields_set - {"model"}}
        if is_weights_path(given.weights):
            raise InputError(
                f"model = {given.model} brings its own weights. Leave out one of the two."
            )
        given = validate(kept | {"weights": name})  # this replaces a preset's weights
    if not _HUB_PREFIX.match(given.weights):  # or `weights` would count as given
        return given
    return given.model_copy(update={"weights": _HUB_PREFIX.sub("", given.weights)})


def _with_weights_configuration(
    settings: Settings, given: Settings, earlier: Settings | None
) -> Settings:
    """Apply the configuration that comes with the weights, wherever the user gave no value."""
    configuration = settings_from_weights(settings)
    is_same_network = _is_same_network(configuration.get("model", ""), given.model)
    if "model" in given.model_fields_set and not is_same_network:
        configuration = _configuration_for_other_network(configuration, given.model)
    if earlier:
        configuration = compat.keep_weights_configuration(configuration, earlier)
    if not configuration:
        return settings
    try:
        checked = validate(configuration)
    except InputError as error:
        raise InputError(f"the configuration of {settings.weights}: {error}") from error
    update = {key: getattr(checked, key) for key in configuration.keys() - given.model_fields_set}
    update["model_args"] = checked.model_args | given.model_args
    return settings.model_copy(update=update)


def _configuration_for_other_network(configuration: RawSettings, model: str) -> RawSettings:
    """Keep the part of the weights' configuration that holds under another `model`."""
    preprocessing = ("mean", "std", "interpolation")
    kept = {key: configuration[key] for key in preprocessing if key in configuration}
    is_vit = model.startswith(("vit_", "deit"))
    arguments = configuration.get("model_args", {}) if is_vit else {}
    kept["model_args"] = {
        key: arguments[key] for key in _SHAPELESS_VIT_ARGUMENTS if key in arguments
    }
    return kept


def _with_weights_file(settings: Settings) -> Settings:
    """Replace a folder of weights by the file in it, and refuse a pickle on real sites."""
    if Path(settings.weights).is_absolute() and Path(settings.weights).is_dir():
        file = file_in_folder(Path(settings.weights))  # which sites then look for by name
        settings = settings.model_copy(update={"weights": str(file)})
    if settings.federation and is_pickle(settings.weights):
        raise InputError(
            f"a site never loads a pickle that the server names, as {settings.weights} is.\n"
            "Save its tensors with safetensors.torch.save_file, and give each site that file."
        )
    return settings


def former_defaults_in(folder: RunFolder) -> dict[str, Any]:
    """Return the method arguments that the run in a folder keeps at their former defaults."""
    plan = folder.resumable_plan()
    return compat.former_defaults_of(plan) if plan else {}


def _with_former_defaults(settings: Settings, given: Settings) -> Settings:
    """Use a method's former defaults, if the same command began a run while they held."""
    changed = compat.FORMER_DEFAULTS.get(settings.method, {})
    former = {name: value for name, value in changed.items() if name not in given.method_args}
    if not former:
        return settings
    old_settings = settings.model_copy(update={"method_args": settings.method_args | former})
    old_folder = RunFolder(Path(old_settings.out or default_out(old_settings)))
    return old_settings if former_defaults_in(old_folder) == former else settings


def _is_same_network(one: str, other: str) -> bool:
    """Compare two timm names up to the dot, after which they only name the weights."""
    return one.partition(".")[0] == other.partition(".")[0]

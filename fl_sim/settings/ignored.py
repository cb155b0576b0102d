"""Warnings about flags that have no effect, given the other settings."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fl_sim.settings.fields import Settings, setting_info
from fl_sim.settings.metadata import DATA, SPLIT
from fl_sim.settings.spelling import dashed
from fl_sim.settings.values import is_named_data
from fl_sim.utils.errors import listing


class _Rule(NamedTuple):
    """Space-separated keys that are ignored when `applies` holds, and the reason why."""

    keys: str
    applies: Callable[[Settings], object]
    reason: str


def _holds_arrays(settings: Settings) -> bool:
    return is_named_data(settings.data) or settings.data.lower().endswith(".npz")


def _is_simulated(settings: Settings) -> bool:
    return not settings.federation


_RULES = (
    _Rule(
        "rounds fraction client_sampler local_epochs lr optimizer momentum weight_decay augment "
        "schedule patience backbone_lr",
        lambda settings: settings.method == "closed-form",
        "the method closed-form takes no gradient steps",
    ),
    _Rule(
        "engine workers ray_address partition shards",
        lambda settings: settings.federation,
        "real sites have their own machines and data",
    ),
    _Rule(
        "columns image_root exclude skip_unreadable data_root",
        lambda settings: settings.federation and not (settings.target or settings.server_data),
        "real sites read their own data, as `fl-sim site` tells them",
    ),
    _Rule("site_timeout", _is_simulated, "a simulation has no sites to wait for"),
    _Rule(
        "workers ray_address restarts",
        lambda settings: settings.engine == "inline",
        "the engine inline has no workers",
    ),
    _Rule(
        "fraction secure_aggregation client_sampler client_sampler_args",
        lambda settings: settings.scope != "federated",
        "only the scope federated combines clients",
    ),
    _Rule(
        "secure_aggregation", lambda settings: settings.method == "local", "local sends no tensor"
    ),
    _Rule(
        "data_root",
        lambda settings: _is_simulated(settings) and not is_named_data(settings.data),
        "`data` is a path, and no named set",
    ),
    _Rule(
        "skip_unreadable bit_depth dicom_decoding",
        lambda settings: _is_simulated(settings) and _holds_arrays(settings),
        "the data holds arrays, and no image files",
    ),
    _Rule(
        "keep_splits",
        lambda settings: _is_simulated(settings) and not _holds_arrays(settings),
        "the splits that a folder or a manifest names are always kept",
    ),
)
# Through their defaults, a method or a model can change the split or the size of the images.
_KEYS_AFFECTING_SPLIT = {"method", "method_args", "model", "model_args", "weights", "head_init"}
_KEYS_AFFECTING_SPLIT |= {"image_size", "interpolation", "patience", "epsilon", "seed", "out"}
_KEYS_AFFECTING_SPLIT |= {"init_from"}


def ignored_by_runs(flags: Collection[str], runs: Sequence[Settings]) -> list[str]:
    """Return warnings about the flags that none of the runs will use."""
    notes, remaining = [], list(flags)
    for rule in _RULES:
        keys = [key for key in remaining if key in rule.keys.split()]
        if keys and all(map(rule.applies, runs)):
            notes.append(_note(keys, rule.reason))
            remaining = [key for key in remaining if key not in keys]
    return notes


def ignored_outside_compare(settings: Settings) -> list[str]:
    """Warn of the settings that only `fl-sim compare` reads, even if a file gave them."""
    unused = ["folds"] if settings.folds > 1 and not settings.fold else []
    if settings.candidates:
        unused.append("candidates")
    return [_note(unused, "this is one run, and not `fl-sim compare`")] if unused else []


def ignored_by_split(flags: Collection[str], settings: Settings) -> list[str]:
    """Return warnings about the flags that `fl-sim data` will not use."""
    used = [
        key
        for key in flags
        if setting_info(key).group in (DATA, SPLIT) or key in _KEYS_AFFECTING_SPLIT
    ]
    notes = ignored_by_runs(used, [settings])
    unused = [key for key in flags if key not in used]
    if unused:
        notes.append(_note(unused, "this command only reads and splits the data"))
    return notes


def ignored_by_evaluation(flags: Collection[str], settings: Settings) -> list[str]:
    """Return warnings about the flags that `fl-sim evaluate` will not use."""
    notes = ignored_by_runs(flags, [settings])
    if settings.federation:
        unused, reason = ["data"], "real sites read their own data"
    else:
        unused, reason = ["epsilon", "delta", "round_timeout"], "no real site is asked"
    unused = [key for key in unused if key in flags]
    return [*notes, _note(unused, reason)] if unused else notes


def _note(keys: Sequence[str], reason: str) -> str:
    names = listing((f"--{dashed(key)}" for key in keys), most=len(keys))
    return f"{names} {'is' if len(keys) == 1 else 'are'} ignored, since {reason}."

"""From a sweep file to its cells."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_sim.protocol.record import Record
from fl_sim.settings.fields import ARGUMENT_KEYS, RawSettings, Settings
from fl_sim.settings.files import locate, read_toml, with_presets
from fl_sim.settings.layers import format_value, merge
from fl_sim.settings.spelling import dashed, underscored
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.seeds import digest

SEARCH_VAL_FRACTION = 0.1
_SWEEP_KEYS = ("grid", "search", "methods", "baseline")

Axes = dict[str, list[Any]]


class Cell(Record):
    """One run of a sweep. Cells that differ only in `seed` and `searched` make one row."""

    method: str
    """A method, or the name of one of the file's [methods] tables."""
    varied: dict[str, Any]
    searched: dict[str, Any]
    seed: int

    @property
    def label(self) -> str:
        values = [
            f"{key}={format_value(value)}" for key, value in (self.varied | self.searched).items()
        ]
        return ", ".join([self.method, *values, f"seed={self.seed}"])

    @property
    def folder(self) -> str:
        readable = re.sub(r"[^A-Za-z0-9.]+", "-", self.label).strip("-.")[:100]
        return f"cells/{readable}-{digest(self.label)[:6]}"


@dataclass(frozen=True)
class Sweep:
    name: str
    baseline: str
    cells: list[tuple[Cell, RawSettings]]


def read_sweep(file: str, flags: RawSettings) -> Sweep:
    """Flags override everything in the file, and replace an axis of the same name."""
    path = locate(file, Path.cwd())
    table = read_toml(path)
    try:
        return _expand(_lowered(table), path, flags)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _expand(table: dict[str, Any], path: Path, flags: RawSettings) -> Sweep:
    if "grid" not in table:
        raise InputError("a sweep needs a [grid] table of lists, such as seed = [0, 1].")
    settings = {key: value for key, value in table.items() if key not in _SWEEP_KEYS}
    base = with_presets(settings, path.parent)
    written = with_presets({**settings, "preset": []}, path.parent)
    grid = _axes(table, "grid", flags)
    overrides = {
        name: _lowered(_table(_table(table, "methods"), name)) for name in _table(table, "methods")
    }
    default = flags.get("method", base.get("method", Settings.model_fields["method"].default))
    methods = [str(name) for name in grid.pop("method", [default])]
    for name in overrides if "method" not in flags else ():
        if name not in methods:
            raise InputError(
                f"[methods.{name}] is not in the grid's `method`. {suggestion(name, methods)}"
            )
    seeds = grid.pop("seed", [flags.get("seed", base.get("seed", 0))])
    if not all(re.fullmatch(r"[0-9]+", str(seed)) for seed in seeds):
        raise InputError(f"seed = {seeds} should be whole numbers from 0.")
    axes = {
        name: (
            grid | _axes(overrides.get(name, {}), "grid", flags),
            _axes(table, "search", flags) | _axes(overrides.get(name, {}), "search", flags),
        )
        for name in methods
    }
    total = len(seeds) * sum(
        math.prod(map(len, [*v.values(), *s.values()])) for v, s in axes.values()
    )
    if total > limits.GRID_CELLS:
        raise InputError(f"the grid has {total:,} cells; the limit is {limits.GRID_CELLS:,}.")
    # Every method gets the validation split, or they would train on different images.
    defaults = (
        {"val_fraction": SEARCH_VAL_FRACTION} if any(search for _, search in axes.values()) else {}
    )
    flags = {key: value for key, value in flags.items() if key != "method"}
    cells = []
    for name, (varying, searching) in axes.items():
        if clash := [
            key
            for key in searching
            if key in varying or key in ("seed", "method", "target", "scope", "select-by")
        ]:
            raise InputError(
                f"'{clash[0]}' cannot be searched: it is part of the grid, or not a hyperparameter."
            )
        if clash := [key for key in ("seed", "method") if key in varying]:
            raise InputError(f"'{clash[0]}' belongs in [grid], not in the grid of {name}.")
        own = {
            key: value
            for key, value in overrides.get(name, {}).items()
            if key not in ("grid", "search")
        }
        layer = {"method": name} | with_presets(own, path.parent)
        for varied, searched, seed in itertools.product(
            _points(varying), _points(searching), seeds
        ):
            presets = with_presets({"preset": varied.get("preset", [])}, path.parent)
            if "method" in presets:
                raise InputError(
                    f"the preset {format_value(varied['preset'])} sets a method, "
                    "so it cannot be in [grid]. "
                    "List the methods in `method`, and give each its `preset` in [methods.NAME]."
                )
            point = [
                _as_settings(key, value, path.parent)
                for key, value in (varied | searched).items()
                if key != "preset"
            ]
            raw = merge(defaults, base, presets, written, layer, *point, flags, {"seed": int(seed)})
            cells.append((Cell(method=name, varied=varied, searched=searched, seed=int(seed)), raw))
    baseline = str(table.get("baseline", "fedavg" if "fedavg" in methods else methods[0]))
    if baseline not in methods and len(methods) > 1:
        raise InputError(
            f"the baseline '{baseline}' is not in the grid's `method`. "
            f"{suggestion(baseline, methods)}"
        )
    return Sweep(path.stem, baseline, cells)


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key.lower() if key.lower() in (*_SWEEP_KEYS, "preset") else key: value
        for key, value in table.items()
    }


def _table(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(child := parent.get(key, {}), dict):
        raise InputError(f"'{key}' should be a table.")
    return child


def _axes(parent: Mapping[str, Any], name: str, flags: RawSettings) -> Axes:
    axes: Axes = {}
    for spelling, values in _table(parent, name).items():
        nested = values.items() if isinstance(values, dict) else [("", values)]
        for argument, options in nested:
            key = dashed(underscored(f"{spelling}.{argument}" if argument else spelling))
            if not isinstance(options, list) or not options:
                raise InputError(f"in [{name}], '{key}' should be a list with at least one value.")
            if len(set(map(format_value, options))) < len(options):
                raise InputError(f"in [{name}], '{key}' has a value twice.")
            owner, _, inner = underscored(key).partition(".")
            if owner == "out":
                raise InputError(
                    f"`out` cannot be in [{name}]: the sweep gives each cell its folder."
                )
            if not (inner in flags.get(owner, {}) if inner else owner in flags):
                axes[key] = options
    return axes


def _points(axes: Axes) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _as_settings(key: str, value: object, base: Path) -> RawSettings:
    owner, _, argument = key.partition(".")
    if argument and underscored(owner) in ARGUMENT_KEYS:
        return with_presets({owner: {argument: value}}, base)
    return with_presets({key: value}, base)

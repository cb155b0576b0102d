"""Reading a sweep file, and expanding its grid into cells."""

import inspect
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_sim.protocol.record import Record
from fl_sim.settings.fields import ARGUMENT_KEYS, RawSettings, Settings
from fl_sim.settings.files import locate, read_toml, with_presets
from fl_sim.settings.layers import format_value, import_name, merge
from fl_sim.settings.spelling import dashed, underscored
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.seeds import digest

SEARCH_VAL_FRACTION = 0.1
_UNSEARCHABLE = ("seed", "method", "target", "scope", "select-by")
_SWEEP_KEYS = ("grid", "search", "methods", "baseline")

Axes = dict[str, list[Any]]
"""The values to try, by setting."""


class Cell(Record):
    """One run of a sweep. Cells that differ only in `seed` and `searched` make one row."""

    method: str
    """The name of a method, or of one of the file's [methods] tables."""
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
    """A sweep's cells, each with its settings, and the method that rows are compared with."""

    name: str
    baseline: str
    cells: list[tuple[Cell, RawSettings]]

    @property
    def out(self) -> Path:
        return Path(self.cells[0][1].get("out") or Path.cwd() / "runs" / self.name)


def read_sweep(file: str, flags: RawSettings) -> Sweep:
    """Read a sweep file. Flags override everything in it, and replace an axis of the same name."""
    path = locate(file, Path.cwd())
    table = read_toml(path)
    try:
        return _expand(_lowered(table), path, flags)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def sweep_of(file: str | None, tables: dict[str, Any], flags: RawSettings) -> Sweep:
    """Make a sweep from Python's tables, which replace those of any file. Classes become names."""
    path = locate(file, Path.cwd()) if file else Path.cwd() / "sweep"
    table = _lowered(read_toml(path)) if file else {}
    given = {key: _plain(value) for key, value in tables.items() if value is not None}
    return _expand(table | given, path, flags)


def _plain(value: Any) -> Any:
    """Convert a value to what a TOML file would hold."""
    if isinstance(value, type) or inspect.isfunction(value):
        return import_name(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _expand(table: dict[str, Any], path: Path, flags: RawSettings) -> Sweep:
    if "grid" not in table:
        raise InputError("a sweep needs a [grid] table of lists, such as seed = [0, 1].")
    settings = {key: value for key, value in table.items() if key not in _SWEEP_KEYS}
    base = with_presets(settings, path.parent)
    written = with_presets({**settings, "preset": []}, path.parent)
    grid = _axes(table, "grid", flags)
    method_tables = _table(table, "methods")
    overrides = {name: _lowered(_table(method_tables, name)) for name in method_tables}
    default_method = (base | flags).get("method", Settings.model_fields["method"].default)
    methods = [str(name) for name in grid.pop("method", [default_method])]
    if "method" not in flags:
        _require_in_grid(overrides, methods)
    seeds = _seeds(grid.pop("seed", [(base | flags).get("seed", 0)]))
    axes = {}
    for name in methods:
        own = overrides.get(name, {})
        varying = grid | _axes(own, "grid", flags)
        searching = _axes(table, "search", flags) | _axes(own, "search", flags)
        axes[name] = varying, searching
    _check_size(axes.values(), len(seeds))
    # Every method gets the validation split, or they would train on different images.
    has_search = any(searching for _, searching in axes.values())
    defaults = {"val_fraction": SEARCH_VAL_FRACTION} if has_search else {}
    flags = {key: value for key, value in flags.items() if key != "method"}
    cells = []
    for name, (varying, searching) in axes.items():
        _check_axes(name, varying, searching)
        own = overrides.get(name, {})
        own = {key: value for key, value in own.items() if key not in ("grid", "search")}
        layer = {"method": name} | with_presets(own, path.parent)
        for varied, searched, seed in itertools.product(
            _points(varying), _points(searching), seeds
        ):
            presets = _varied_presets(varied, path.parent)
            point = [
                _as_settings(key, value, path.parent)
                for key, value in (varied | searched).items()
                if key != "preset"
            ]
            raw = merge(defaults, base, presets, written, layer, *point, flags, {"seed": seed})
            cells.append((Cell(method=name, varied=varied, searched=searched, seed=seed), raw))
    return Sweep(path.stem, _baseline(table, methods), cells)


def _require_in_grid(names: Iterable[str], methods: list[str]) -> None:
    for name in names:
        if name not in methods:
            raise InputError(
                f"[methods.{name}] is not in the grid's `method`. {suggestion(name, methods)}"
            )


def _seeds(values: list[Any]) -> list[int]:
    if not all(re.fullmatch(r"[0-9]+", str(value)) for value in values):
        raise InputError(f"seed = {values} should be whole numbers from 0.")
    return [int(value) for value in values]


def _check_size(axes_by_method: Iterable[tuple[Axes, Axes]], seeds: int) -> None:
    total = 0
    for varying, searching in axes_by_method:
        total += seeds * math.prod(map(len, [*varying.values(), *searching.values()]))
    if total > limits.GRID_CELLS:
        raise InputError(f"the grid has {total:,} cells; the limit is {limits.GRID_CELLS:,}.")


def _check_axes(method: str, varying: Axes, searching: Axes) -> None:
    for key in searching:
        if key in varying or key in _UNSEARCHABLE:
            raise InputError(
                f"'{key}' cannot be searched: it is part of the grid, or not a hyperparameter."
            )
    for key in ("seed", "method"):
        if key in varying:
            raise InputError(f"'{key}' belongs in [grid], not in the grid of {method}.")


def _varied_presets(varied: dict[str, Any], folder: Path) -> RawSettings:
    """Read the preset that a point of the grid names, if it names one."""
    presets = with_presets({"preset": varied.get("preset", [])}, folder)
    if "method" in presets:
        raise InputError(
            f"the preset {format_value(varied['preset'])} sets a method, so it cannot be "
            "in [grid]. List the methods in `method`, and give each its `preset` in [methods.NAME]."
        )
    return presets


def _baseline(table: dict[str, Any], methods: list[str]) -> str:
    baseline = str(table.get("baseline", "fedavg" if "fedavg" in methods else methods[0]))
    if baseline not in methods and len(methods) > 1:
        raise InputError(
            f"the baseline '{baseline}' is not in the grid's `method`. "
            f"{suggestion(baseline, methods)}"
        )
    return baseline


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    """Lower the case of the keys that a sweep reads itself."""
    return {
        key.lower() if key.lower() in (*_SWEEP_KEYS, "preset") else key: value
        for key, value in table.items()
    }


def _table(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    child = parent.get(key, {})
    if not isinstance(child, dict):
        raise InputError(f"'{key}' should be a table.")
    return child


def _axes(parent: Mapping[str, Any], name: str, flags: RawSettings) -> Axes:
    """Read a [grid] or [search] table, without the axes that a flag replaces."""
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
            has_flag = inner in flags.get(owner, {}) if inner else owner in flags
            if not has_flag:
                axes[key] = options
    return axes


def _points(axes: Axes) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _as_settings(key: str, value: object, base: Path) -> RawSettings:
    owner, _, argument = key.partition(".")
    if argument and underscored(owner) in ARGUMENT_KEYS:
        return with_presets({owner: {argument: value}}, base)
    return with_presets({key: value}, base)

"""Settings from TOML files, and from the presets that ship with the package."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_sim.io.text import read_text
from fl_sim.settings.fields import RawSettings
from fl_sim.settings.layers import merge, normalize
from fl_sim.settings.spelling import underscored
from fl_sim.utils.errors import InputError, suggestion

_PACKAGE = Path(__file__).parents[1]
_MAX_PRESET_DEPTH = 8


def presets() -> dict[str, Path]:
    """Return each preset's file. They are inside an installed package, and beside a checkout's."""
    root = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent
    return {
        path.stem: path
        for folder in ("strategies", "partitions")
        for path in sorted((root / folder).glob("*.toml"))
    }


def locate(name: str, base: Path) -> Path:
    """Return the file that `name` refers to: a path relative to `base`, or a preset."""
    path = base / Path(name).expanduser()
    if path.is_file():
        return path
    if name in presets():
        return presets()[name]
    if name.lower().endswith(".toml") or "/" in name:
        raise InputError(f"the settings file {path} does not exist.")
    raise InputError(f"'{name}' is neither a file nor a preset. {suggestion(name, presets())}")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = ""
        if any(quote in text for quote in "“”‘’"):
            hint = ' Use straight quotes (").'
        elif "\\" in text:
            hint = " Write a Windows path in single quotes, or with forward slashes."
        elif "\xa0" in text:
            hint = " Replace its non-breaking spaces with plain ones."
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from error


def read_settings(name: str, base: Path, depth: int = 0) -> RawSettings:
    path = locate(name, base)
    table = read_toml(path)
    if depth > _MAX_PRESET_DEPTH:
        raise InputError(f"{path} includes itself through `preset`.")
    if "grid" in table:
        raise InputError(f"{path} has a [grid] table. Run it with `fl-sim sweep`.")
    try:
        return with_presets(table, path.parent, depth + 1)
    except InputError as error:
        if depth:  # only the outermost file is named
            raise error from None
        raise InputError(f"{path}: {error}") from None


def read_preset(name: str) -> RawSettings:
    """Read a preset, even if the working folder has a file of the same name."""
    return read_settings(str(presets()[name]), Path())


def with_presets(table: Mapping[str, Any], base: Path, depth: int = 0) -> RawSettings:
    """Return the table's settings on top of the presets or files that its `preset` key names."""
    own = {key: value for key, value in table.items() if underscored(key) != "preset"}
    named: Any = next((value for key, value in table.items() if key not in own), [])
    names = named if isinstance(named, list | tuple) else [named]
    layers = [read_settings(str(name), base, depth) for name in names]
    return merge(*layers, normalize(own, base))

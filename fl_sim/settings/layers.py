"""Settings as they are given: one layer from each file or command line, merged in order."""

import inspect
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from fl_sim.settings.fields import ARGUMENT_KEYS, PARTITIONS, RawSettings, Settings, setting_info
from fl_sim.settings.spelling import dashed, underscored
from fl_sim.settings.values import is_weights_file
from fl_sim.utils.errors import InputError, suggestion


def normalize(given: Mapping[str, Any], base: Path) -> RawSettings:
    """Check one layer's keys, and make its paths absolute, taking them as relative to `base`."""
    layer: RawSettings = {}
    for spelling, value in given.items():
        key = underscored(spelling)
        if key not in Settings.model_fields:
            hint = suggestion(dashed(key), map(dashed, Settings.model_fields))
            raise InputError(f"unknown setting '{spelling}'. {hint}")
        if key in layer:
            raise InputError(f"the setting '{dashed(key)}' is given twice.")
        if value is not None:
            layer[key] = _normalize_value(key, value, base)
    return layer


def _normalize_value(key: str, value: Any, base: Path) -> Any:
    if key in ARGUMENT_KEYS:
        return {
            name: _absolute(item, base) if is_weights_file(item) else item
            for name, item in parse_arguments(key, value).items()
        }
    if isinstance(value, type) or (key == "augment" and inspect.isfunction(value)):
        return import_name(value)
    if f"{key}_args" in ARGUMENT_KEYS and is_dataclass(value):
        raise InputError(
            f"give `{key}` the class {type(value).__name__}, and its arguments as `{key}_args`."
        )
    if isinstance(value, os.PathLike):
        return _absolute(os.fspath(value), base)
    if not isinstance(value, str) or not value:
        return value
    is_word = not re.search(r"[./\\]", value)
    if key == "partition" and is_word and value not in PARTITIONS and not (base / value).is_file():
        raise InputError(f"unknown partition '{value}'. {suggestion(value, PARTITIONS)}")
    if key == "data" and "_" in value and os.path.isdir(base / value):
        return _absolute(value, base)  # a folder called pathmnist_224 wins over the named set
    if key == "weights" and value != "pretrained" and os.path.isdir(base / value):
        return _absolute(value, base)
    return _absolute(value, base) if setting_info(key).is_path(value) else value


def import_name(code: Any) -> str:
    """Name a class or a function as module:name."""
    return f"{code.__module__}:{code.__qualname__}"


def _absolute(value: str, base: Path) -> str:
    if "\0" in value:
        raise InputError(f"{value!r} is not a path.")
    path = base / os.path.expanduser(value)
    if "\\" in value and not os.path.exists(path):
        path = base / value.replace("\\", "/")
    return os.path.abspath(path)


def parse_arguments(key: str, given: object) -> dict[str, Any]:
    """Parse `"hidden=64,scale=1.5"`, or a table, into a dictionary."""
    if isinstance(given, Mapping):
        return {
            underscored(name): os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in given.items()
            if value is not None
        }
    # Only a comma before `name=` separates, so that a value may be a list: layers=norm,head.
    pairs = re.split(r",\s*(?=[\w-]+\s*=)", str(given).strip(", ")) if given != "" else []
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{dashed(key)} = {given!r} should look like name=value,name=value.")
        arguments[underscored(name)] = _literal(text.strip())
    return arguments


def _literal(text: str) -> Any:
    """Parse a TOML value, or else return the text as it is."""
    if text.lstrip("+-") in ("nan", "inf"):
        return text
    literal = text.lower() if text in ("True", "False") else text
    try:
        return tomllib.loads(f"value = {literal}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def merge(*layers: Mapping[str, Any]) -> RawSettings:
    """Merge layers, with later ones winning. `method_args` accumulate until `method` changes.

    The other `_args` settings do likewise.
    """
    merged: RawSettings = {}
    for layer in layers:
        for owner in (key.removesuffix("_args") for key in ARGUMENT_KEYS):
            if owner in layer and merged.get(owner, layer[owner]) != layer[owner]:
                merged.pop(f"{owner}_args", None)
        for key, value in layer.items():
            merged[key] = {**merged.get(key, {}), **value} if key in ARGUMENT_KEYS else value
    return merged


def format_value(value: object) -> str:
    """Format a setting's value as it would be typed."""
    if isinstance(value, list):
        return "+".join(map(format_value, value))
    if isinstance(value, dict):
        return ",".join(f"{key}={format_value(item)}" for key, item in value.items())
    return str(value).lower() if isinstance(value, bool) else str(value)

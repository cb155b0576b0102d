"""The kinds of value that settings and arguments take."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fl_sim.utils import limits
from fl_sim.utils.errors import suggestion
from fl_sim.utils.names import name_key

ROLES = ("path", "label", "client", "domain", "group", "split")
"""What a column can say of an image."""


def is_named_data(value: str) -> bool:
    return re.fullmatch(r"digits|cifar100?|[a-z]+mnist(3d)?(_[0-9]+)?", value) is not None


def is_weights_file(value: object) -> bool:
    return isinstance(value, str) and value.lower().endswith(".safetensors")


def is_pickle(value: str) -> bool:
    return value.lower().endswith((".pt", ".pth", ".bin", ".ckpt", ".pth.tar"))


def is_weights_path(value: str) -> bool:
    return (
        is_weights_file(value)
        or is_pickle(value)
        or re.match(r"[/~]|\.\.?([/\\]|$)", value) is not None
    )


def as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _off_as_none(value: object) -> object:
    """TOML has no null, and a sweep may want a run without noise beside the others."""
    return None if value is False or str(value).strip().lower() in ("off", "none") else value


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    if isinstance(value, list | tuple) and len(value) > limits.CLASSES:
        raise ValueError(f"names {len(value):,} classes; the limit is {limits.CLASSES:,}")
    if isinstance(value, list | tuple) and len({name_key(str(v)) for v in value}) < len(value):
        raise ValueError("should name each class once")
    return value


def _listed_numbers(value: object) -> object:
    return re.findall(r"[^\s,;()\[\]]+", value) if isinstance(value, str) else value


def _three_numbers(value: object) -> object:
    items = _listed_numbers(value)
    items = list(items) if isinstance(items, list | tuple) else [items]
    if len(items) not in (1, 3):
        raise ValueError("should be one number or three, with decimal points")
    if any(abs(as_number(str(item)) or 0) > 1 for item in items):
        raise ValueError("should be for pixels from 0 to 1; divide it by 255")
    return items * (3 // len(items))


def _patterns(value: object) -> object:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        items = [items]
    return [pattern for item in items if (pattern := str(item).strip().replace("\\", "/"))]


def _centre_and_width(value: Any) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    items = _listed_numbers(value)
    if not isinstance(items, list | tuple) or len(items) != 2:
        raise ValueError("should be a centre and a width, as 40,400, with decimal points")
    if (width := as_number(str(items[1]))) is not None and width < 2:
        raise ValueError("should have a width of 2 or more")
    return items


def _roles(value: object) -> object:
    if isinstance(value, str):
        # Only a comma before `name=` separates, so that a role may have a list of columns.
        parts = re.split(r"[,;]\s*(?=[\w-]+\s*=)", value.strip(", ")) if value.strip() else []
        if not all("=" in part for part in parts):
            raise ValueError("should look like path=image_id,label=dx")
        pairs = [tuple(part.split("=", 1)) for part in parts]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        return value
    roles: dict[str, str] = {}
    for given, named in pairs:
        if (role := name_key(str(given))) not in ROLES:
            raise ValueError(f"has no role '{given}'. {suggestion(role, ROLES).rstrip('.')}")
        if role in roles:
            raise ValueError(f"gives the role {role} twice")
        names = named if isinstance(named, list | tuple) else [named]
        roles[role] = ",".join(str(name).strip().strip("\"'") for name in names)
    return {role: roles[role] for role in ROLES if role in roles}


Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Interpolation = Literal["bilinear", "bicubic"]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(gt=0, le=1)]
Part = Annotated[Real, Field(ge=0, lt=1)]


Side = Annotated[Whole, Field(ge=4, le=2048)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
ByChannel = Annotated[tuple[Real, Real, Real], BeforeValidator(_three_numbers)]
Spread = Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_three_numbers)]
Arguments = dict[str, Any]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_patterns)]
Window = Annotated[tuple[Real, Real], BeforeValidator(_centre_and_width)]
Roles = Annotated[dict[str, str], BeforeValidator(_roles)]
DicomDecoding = Literal["standard", "linear"]
Epsilon = Annotated[Annotated[Real, Field(ge=0.01, le=1000)] | None, BeforeValidator(_off_as_none)]

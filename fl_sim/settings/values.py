"""The validated types of settings and arguments, and the parsers behind them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fl_sim.utils import limits
from fl_sim.utils.errors import suggestion
from fl_sim.utils.names import name_key

ROLES = ("path", "label", "mask", "bag", "client", "domain", "group", "split")
"""The roles that a manifest's column, or a folder level, can have."""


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


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _off_as_none(value: object) -> object:
    """Read "off" as None. TOML has no null, and a sweep may mix runs with and without noise."""
    return None if value is False or str(value).strip().lower() in ("off", "none") else value


def _as_fraction(value: object) -> object:
    """Read 5% or 0.05. A bare 5 is refused, since a bare 0.5 could then be either."""
    text = str(value).strip().replace(",", ".")
    number = as_number(text.removesuffix("%"))
    if value is None or number is None:
        return value
    if text.endswith("%"):
        return number / 100
    if number >= 1:
        raise ValueError(f"should be a fraction, or have a percent sign, as {number:g}%")
    return number


def _class_names(value: object) -> object:
    if isinstance(value, int) and not isinstance(value, bool):
        value = [value]
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    if isinstance(value, list | tuple) and len(value) > limits.CLASSES:
        raise ValueError(f"names {len(value):,} classes; the limit is {limits.CLASSES:,}")
    if isinstance(value, list | tuple) and len({name_key(str(v)) for v in value}) < len(value):
        raise ValueError("should name each class once")
    return value


def _split_numbers(value: object) -> object:
    return re.findall(r"[^\s,;()\[\]]+", value) if isinstance(value, str) else value


def _three_numbers(value: object) -> object:
    items = _split_numbers(value)
    items = list(items) if isinstance(items, list | tuple) else [items]
    if len(items) not in (1, 3):
        raise ValueError("should be one number or three, with decimal points")
    if any(abs(as_number(str(item)) or 0) > 1 for item in items):
        raise ValueError("should be for pixels from 0 to 1; divide it by 255")
    return items * 3 if len(items) == 1 else items


def _patterns(value: object) -> object:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        items = [items]
    patterns = [str(item).strip().replace("\\", "/") for item in items]
    return [pattern for pattern in patterns if pattern]


def _centre_and_width(value: Any) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    items = _split_numbers(value)
    if not isinstance(items, list | tuple) or len(items) != 2:
        raise ValueError("should be a centre and a width, as 40,400, with decimal points")
    width = as_number(str(items[1]))
    if width is not None and width < 2:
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
        role = name_key(str(given))
        if role not in ROLES:
            raise ValueError(f"has no role '{given}'. {suggestion(role, ROLES).rstrip('.')}")
        if role in roles:
            raise ValueError(f"gives the role {role} twice")
        names = named if isinstance(named, list | tuple) else [named]
        roles[role] = ",".join(str(name).strip().strip("\"'") for name in names)
    return {role: roles[role] for role in ROLES if role in roles}


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_bool)]
Interpolation = Literal["bilinear", "bicubic"]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Real, Field(gt=0)]
PositiveFraction = Annotated[Real, Field(gt=0, le=1)]
FractionBelowOne = Annotated[Real, Field(ge=0, lt=1)]
Prevalence = Annotated[Annotated[Real, Field(gt=0, lt=1)] | None, BeforeValidator(_as_fraction)]
ImageSize = Annotated[Integer, Field(ge=4, le=2048)]
Names = Annotated[tuple[str, ...], BeforeValidator(_class_names)]
ChannelMean = Annotated[tuple[Real, Real, Real], BeforeValidator(_three_numbers)]
ChannelStd = Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_three_numbers)]
Arguments = dict[str, Any]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_patterns)]
Window = Annotated[tuple[Real, Real], BeforeValidator(_centre_and_width)]
Roles = Annotated[dict[str, str], BeforeValidator(_roles)]
DicomDecoding = Literal["standard", "linear"]
Epsilon = Annotated[Annotated[Real, Field(ge=0.01, le=1000)] | None, BeforeValidator(_off_as_none)]


AUGMENTATIONS = ("crop", "crop-flip", "flip-rotate", "colour")


def _augmentations(given: object) -> str:
    """Check a list of augmentations, and write it with commas."""
    parts = given if isinstance(given, list | tuple) else re.split("[,+]", str(given))
    names = [str(part).strip() for part in parts]
    if names == ["none"]:
        return "none"
    for name in names:
        if name not in AUGMENTATIONS and ":" not in name:
            raise ValueError(
                f"should be none, or any of {', '.join(AUGMENTATIONS)} and module:function"
            )
    if (
        sum(":" in name for name in names) > 1
        or sum(name.startswith("crop") for name in names if ":" not in name) > 1
    ):
        raise ValueError("should have one function at most, and one of crop and crop-flip")
    return ",".join(names)


Augmentations = Annotated[str, BeforeValidator(_augmentations)]


AXES = ("sagittal", "coronal", "axial")
"""The slices across the three axes of a RAS+ volume."""


def _axes(given: object) -> tuple[str, ...]:
    """Read a list of axes, by name or by number, and put it in one order."""
    parts = given if isinstance(given, list | tuple) else str(given).replace(",", " ").split()
    spellings = {name: name for name in AXES} | {str(at): name for at, name in enumerate(AXES)}
    keys = {name_key(str(part)) for part in parts}
    if keys == {"all"}:
        return AXES
    if keys - spellings.keys():
        raise ValueError(f"should be all, or any of {', '.join(AXES)}, which are also 0, 1 and 2")
    return tuple(name for name in AXES if name in {spellings[key] for key in keys})


Axes = Annotated[tuple[str, ...], BeforeValidator(_axes)]

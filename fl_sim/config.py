"""Internal: the one set of settings behind flags, TOML files, `flwr run -c` and Python."""

import os
import re
import reprlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fl_sim.basics import limits
from fl_sim.basics.errors import InputError, suggestion
from fl_sim.basics.names import name_key

RawSettings = dict[str, Any]
"""Settings as given, with underscores in their keys, before defaults and validation."""

PARTITIONS = ("dirichlet", "iid", "shards", "domain", "domain-dirichlet", "manifest")
ARGUMENT_KEYS = ("method_args", "model_args")
SITE_KEYS = ("data", "data_root", "cache_dir", "bit_depth", "device", "threads")
LAUNCHER_KEYS = ("engine", "workers", "federation", "restarts", "ray_address")


def dashed(key: str) -> str:
    return key.replace("_", "-")


def underscored(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    if isinstance(value, list | tuple) and len(value) > limits.CLASSES:
        raise ValueError(f"names {len(value):,} classes; the limit is {limits.CLASSES:,}")
    if isinstance(value, list | tuple) and len({name_key(str(v)) for v in value}) < len(value):
        raise ValueError("should name each class once")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(gt=0, le=1)]
Part = Annotated[Real, Field(ge=0, lt=1)]


def _key(default: Any, meaning: str, **bounds: Any) -> Any:
    return Field(default, description=meaning, **bounds)


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, protected_namespaces=()
    )

    method: str = _key("fedperfix", "a built-in method, or module:Class")
    method_args: dict[str, Any] = _key({}, "the method's arguments, as hidden=64,scale=1.5")

    data: str = _key("digits", "digits, cifar10, cifar100, a MedMNIST name, or a path")
    data_root: str = _key("", "where named data sets are kept and downloaded to")
    cache_dir: str = _key("", "where decoded images are kept")
    classes: Annotated[tuple[str, ...], BeforeValidator(_split_commas)] = _key(
        (), "class names in label order; by default, those found"
    )
    bit_depth: Whole = _key(16, "bits in use in 16-bit image files", ge=8, le=16)
    subset: Share = _key(1.0, "seeded share of the images to use")

    partition: str = _key("dirichlet", f"{', '.join(PARTITIONS)}, or a CSV file")
    clients: Count = _key(8, "number of clients", le=limits.CLIENTS)
    alpha: Positive = _key(0.5, "Dirichlet concentration; smaller is more skewed")
    shards: Count = _key(2, "shards per client, for the partition shards")
    min_samples: Count = _key(10, "fewest images that a client may hold")
    test_fraction: Part = _key(0.25, "share of a client's images kept for testing", gt=0)
    val_fraction: Part = _key(0.0, "share of a client's images kept for validation")
    keep_splits: bool = _key(False, "keep the official splits of a named set or an .npz file")
    target: str = _key("", "domain left out of training, for the final test")
    server_data: str = _key("", "A2XP: the server's own images, as a path or a fraction")

    model: str = _key("vit_mini", "vit_mini or a timm name")
    model_args: dict[str, Any] = _key({}, "arguments for timm, as drop_path_rate=0.1")
    weights: str = _key("", "pretrained, a Hugging Face repository or a safetensors file")
    image_size: Annotated[Whole, Field(ge=4, le=2048)] | None = _key(
        None, "side of the model's input; by default, the model's own"
    )

    rounds: Count = _key(10, "rounds of training")
    fraction: Share = _key(1.0, "share of the clients that train in each round")
    local_epochs: Count = _key(2, "passes over its images that a client makes in a round")
    batch_size: Count = _key(32, "images in a batch")
    lr: Positive = _key(5e-4, "learning rate")
    optimizer: Literal["adamw", "adam", "sgd"] = _key("adamw", "adamw, adam or sgd")
    momentum: Part = _key(0.0, "SGD's momentum")
    weight_decay: Real = _key(0.0, "weight decay", ge=0)
    augment: Literal["none", "crop", "crop-flip"] = _key("none", "none, crop or crop-flip")
    seed: Whole = _key(0, "seed of the split, the weights and the training", ge=0, lt=2**63)
    eval_every: Count = _key(1, "rounds between evaluations of all clients")
    quorum: Share = _key(0.5, "share of a round's clients that must succeed")
    round_timeout: Positive = _key(3600.0, "seconds to wait for a round's replies")

    engine: Literal["ray", "inline"] = _key("ray", "ray or inline")
    workers: Count | None = _key(None, "clients at once; by default, what the machine holds")
    threads: Count = _key(1, "threads per client", le=1024)
    device: Literal["auto", "cpu", "cuda", "mps"] = _key("auto", "auto, cpu, cuda or mps")
    precision: Literal["fp32", "bf16"] = _key("fp32", "fp32 or bf16")
    compile: bool = _key(False, "use torch.compile, paid for once per worker")
    restarts: Whole = _key(3, "times that a dead engine is restarted", ge=0)
    ray_address: str = _key("", "an existing Ray cluster to simulate on")
    federation: str = _key("", "a server kit: run on its real sites")
    site_timeout: Positive = _key(300.0, "seconds to wait for every site to connect")
    out: str = _key("", "the run folder; the same command with the same folder resumes")

    def as_written(self) -> dict[str, Any]:
        """With the keys and values that a TOML file would have."""
        values = self.model_dump(mode="json", exclude_none=True)
        return {dashed(key): value for key, value in values.items()}

    @property
    def server_fraction(self) -> float | None:
        return _as_number(self.server_data)

    @property
    def cache_folder(self) -> Path:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return Path(self.cache_dir) if self.cache_dir else user_cache / "fl-sim"


def validate(raw: Mapping[str, Any]) -> Settings:
    try:
        settings = Settings(**raw)
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from error
    if settings.test_fraction + settings.val_fraction >= 1:
        raise InputError(
            f"test-fraction ({settings.test_fraction}) and val-fraction ({settings.val_fraction}) "
            "leave no images for training. Their sum must be below 1."
        )
    if settings.server_fraction is not None and not 0 < settings.server_fraction < 1:
        raise InputError(
            f"server-data = {settings.server_data}: a fraction must be between 0 and 1."
        )
    if settings.momentum and settings.optimizer != "sgd":
        raise InputError(f"momentum applies to the optimizer sgd, not to {settings.optimizer}.")
    return settings


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


def describe_invalid(error: ValidationError) -> str:
    first = error.errors()[0]
    problem = re.sub(r"^(Input |Value error, )", "", first["msg"])
    problem = problem.split(", unable to")[0]
    if not first["loc"]:
        return f"{problem}."
    key = dashed(str(first["loc"][0]))
    return (
        f"{key} is required."
        if first["type"] == "missing"
        else f"{key} = {_BRIEF.repr(first['input'])} {problem}."
    )


def normalize(given: Mapping[str, Any], base: Path) -> RawSettings:
    """One layer of settings with its keys checked, and its paths made absolute from `base`."""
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
    if key == "method" and isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return _absolute(os.fspath(value), base)
    if not isinstance(value, str) or not value:
        return value
    is_word = not re.search(r"[./\\]", value)
    if key == "partition" and is_word and value not in PARTITIONS and not (base / value).is_file():
        raise InputError(f"unknown partition '{value}'. {suggestion(value, PARTITIONS)}")
    return _absolute(value, base) if _is_path(key, value) else value


def _is_path(key: str, value: str) -> bool:
    return (
        key in ("data_root", "cache_dir", "federation", "out")
        or (key == "data" and not is_named_data(value))
        or (key == "partition" and value not in PARTITIONS)
        or (key == "server_data" and _as_number(value) is None)
        or (key == "weights" and is_weights_file(value))
    )


def is_named_data(value: str) -> bool:
    return re.fullmatch(r"digits|cifar100?|[a-z]+mnist(3d)?", value) is not None


def is_weights_file(value: object) -> bool:
    return isinstance(value, str) and value.lower().endswith(".safetensors")


def _absolute(value: str, base: Path) -> str:
    if "\0" in value:
        raise InputError(f"{value!r} is not a path.")
    path = base / os.path.expanduser(value)
    if "\\" in value and not os.path.exists(path):
        path = base / value.replace("\\", "/")
    return os.path.abspath(path)


def _as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def parse_arguments(key: str, given: object) -> dict[str, Any]:
    """`"hidden=64,scale=1.5"` or a table, as a dictionary."""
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
    if text.lstrip("+-") in ("nan", "inf"):
        return text
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")[
            "value"
        ]
    except tomllib.TOMLDecodeError:
        return text


def merge(*layers: Mapping[str, Any]) -> RawSettings:
    """Later layers win. Arguments add up, until their method or model is replaced."""
    merged: RawSettings = {}
    for layer in layers:
        for owner in ("method", "model"):
            if owner in layer and merged.get(owner, layer[owner]) != layer[owner]:
                merged.pop(f"{owner}_args", None)
        for key, value in layer.items():
            merged[key] = {**merged.get(key, {}), **value} if key in ARGUMENT_KEYS else value
    return merged

"""The one set of settings behind flags, TOML files, `flwr run -c` and Python.

A setting is declared here alone. Flower also needs its name in pyproject.toml.
"""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fl_sim.settings.metadata import (
    COMPARE,
    DATA,
    FAULTS,
    MACHINE,
    METHOD,
    MODEL,
    PLACE,
    PRIVACY,
    REPORT,
    SPLIT,
    TRAINING,
    Info,
)
from fl_sim.settings.spelling import dashed, describe_invalid
from fl_sim.settings.subgroups import Subgroups
from fl_sim.settings.values import (
    Arguments,
    Augmentations,
    Axes,
    ChannelMean,
    ChannelStd,
    Count,
    DicomDecoding,
    Epsilon,
    FractionBelowOne,
    ImageSize,
    Integer,
    Interpolation,
    Names,
    Patterns,
    Positive,
    PositiveFraction,
    Prevalence,
    Real,
    Roles,
    Window,
    as_number,
    is_named_data,
    is_weights_path,
)
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError

RawSettings = dict[str, Any]
"""Settings as given, with underscores in their keys, before defaults and validation."""

PARTITIONS = ("dirichlet", "iid", "shards", "domain", "domain-dirichlet", "manifest")


class Settings(BaseModel):
    """The validated settings of a run. docs/settings.md explains each."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, protected_namespaces=()
    )

    method: Annotated[str, Info(METHOD, "a built-in method, or module:Class", exported=True)] = (
        "fedperfix"
    )
    method_args: Annotated[
        Arguments, Info(METHOD, "the method's arguments, as hidden=64,scale=1.5", exported=True)
    ] = {}
    aggregator: Annotated[str, Info(METHOD, "a built-in aggregator, or module:Class")] = "mean"
    aggregator_args: Annotated[
        Arguments, Info(METHOD, "the aggregator's arguments, as lr=0.01,tau=0.001")
    ] = {}
    client_sampler: Annotated[
        str, Info(METHOD, "uniform, or module:Class, to choose each round's clients")
    ] = "uniform"
    client_sampler_args: Annotated[
        Arguments, Info(METHOD, "the client sampler's arguments, as rate=0.2")
    ] = {}
    scope: Annotated[
        Literal["federated", "alone", "pooled"],
        Info(METHOD, "federated, alone (local training only) or pooled (centralized)"),
    ] = "federated"
    data: Annotated[
        str,
        Info(
            DATA,
            "digits, cifar10, cifar100, a MedMNIST name, or a path",
            is_path=lambda value: not is_named_data(value),
            local=True,
            site=True,
        ),
    ] = "digits"
    data_root: Annotated[
        str,
        Info(
            DATA,
            "where named data sets are kept and downloaded to",
            "free",
            is_path=bool,
            local=True,
            site=True,
        ),
    ] = ""
    cache_dir: Annotated[
        str,
        Info(DATA, "where decoded images are kept", "free", is_path=bool, local=True, site=True),
    ] = ""
    columns: Annotated[
        Roles,
        Info(DATA, "each role's column, as path=image_id,label=dx", local=True, site=True),
    ] = {}
    image_root: Annotated[
        str,
        Info(
            DATA,
            "the folder of a manifest's images; by default, the manifest's own",
            is_path=bool,
            local=True,
            site=True,
        ),
    ] = ""
    exclude: Annotated[
        Patterns, Info(DATA, "files to leave out, as masks,*_seg.png", local=True, site=True)
    ] = ()
    skip_unreadable: Annotated[
        bool, Info(DATA, "list and leave out damaged images", "free", local=True, site=True)
    ] = False
    task: Annotated[
        str,
        Info(DATA, "single-label, multi-label or segmentation", site=True, exported=True),
    ] = "single-label"
    classes: Annotated[
        Names, Info(DATA, "class names in label order; by default, those found")
    ] = ()
    bit_depth: Annotated[
        Integer,
        Field(ge=8, le=16),
        Info(DATA, "bits in use in 16-bit image files", site=True, exported=True),
    ] = 16
    window: Annotated[
        Window | None,
        Info(DATA, "centre,width for CT, DICOM and 16-bit images", site=True, exported=True),
    ] = None
    dicom_decoding: Annotated[
        DicomDecoding | None,
        Info(DATA, "standard, or linear as in release 0.1.0; by default, as the run began"),
    ] = None
    """Once resolved, it is None only in a run that release 0.1.0 began."""
    slices: Annotated[
        Annotated[Count, Field(le=limits.BAG_IMAGES)] | Literal["all"] | None,
        Info(DATA, "slices of a volume along each axis, or all", exported=True),
    ] = None
    axes: Annotated[
        Axes,
        Info(DATA, "any of sagittal, coronal and axial, or all; by default, one", exported=True),
    ] = ()
    subset: Annotated[
        PositiveFraction, Info(DATA, "fraction of the images to use, drawn by the seed")
    ] = 1.0
    partition: Annotated[
        str,
        Info(
            SPLIT,
            f"{', '.join(PARTITIONS)}, or a CSV file",
            is_path=lambda value: value not in PARTITIONS,
        ),
    ] = "dirichlet"
    clients: Annotated[Count, Field(le=limits.CLIENTS), Info(SPLIT, "number of clients")] = 8
    alpha: Annotated[Positive, Info(SPLIT, "Dirichlet concentration; smaller is more skewed")] = 0.5
    shards: Annotated[Count, Info(SPLIT, "shards per client, for the partition shards")] = 2
    min_samples: Annotated[
        Count, Info(SPLIT, "minimum number of images per client", onboard=True)
    ] = 10
    test_fraction: Annotated[
        FractionBelowOne,
        Field(gt=0),
        Info(SPLIT, "fraction of a client's images held out for testing", onboard=True),
    ] = 0.25
    val_fraction: Annotated[
        FractionBelowOne, Info(SPLIT, "fraction of a client's images held out for validation")
    ] = 0.0
    keep_splits: Annotated[
        bool, Info(SPLIT, "keep the official splits of a named set or an .npz file")
    ] = False
    blind_split: Annotated[
        bool, Info(SPLIT, "split without reading the labels of images that are marked as test")
    ] = False
    hash_split: Annotated[
        bool, Info(SPLIT, "split each patient by a hash alone, as `epsilon` always does")
    ] = False
    folds: Annotated[
        Count, Field(le=20), Info(SPLIT, "cross-validation folds, for compare or with `fold`")
    ] = 1
    fold: Annotated[
        Count | None, Info(SPLIT, "the one of the `folds` that a single run is tested on")
    ] = None
    target: Annotated[str, Info(SPLIT, "domain left out of training, for the final test")] = ""
    server_data: Annotated[
        str,
        Info(
            SPLIT,
            "A2XP: the server's own images, as a path or a fraction",
            is_path=lambda value: as_number(value) is None,
            exported=True,
        ),
    ] = ""
    model: Annotated[
        str, Info(MODEL, "vit_mini, a timm name, or module:function", exported=True)
    ] = "vit_mini"
    model_args: Annotated[
        Arguments, Info(MODEL, "timm's arguments, as drop_path_rate=0.1", exported=True)
    ] = {}
    weights: Annotated[
        str,
        Info(
            MODEL,
            "pretrained, a Hugging Face repository, or a file or folder",
            is_path=is_weights_path,
        ),
    ] = ""
    image_size: Annotated[
        ImageSize | None, Info(MODEL, "height and width of the input; by default, the model's own")
    ] = None
    mean: Annotated[
        ChannelMean | None,
        Info(MODEL, "normalization mean (0 to 1), as 0.5 or r,g,b; by default, the weights' own"),
    ] = None
    std: Annotated[
        ChannelStd | None, Info(MODEL, "normalization standard deviation, given like the mean")
    ] = None
    interpolation: Annotated[
        Interpolation | None,
        Info(MODEL, "for resizing: bilinear or bicubic; by default, the weights' own"),
    ] = None
    head_init: Annotated[
        Literal["random", "closed-form"],
        Info(MODEL, "classifier initialization: random or closed-form"),
    ] = "random"
    pooling: Annotated[
        Literal["mean", "attention"],
        Info(MODEL, "how a bag's features become one: mean or attention", exported=True),
    ] = "mean"
    init_from: Annotated[
        str,
        Info(MODEL, "a finished run or an exported model to start from", is_path=bool, local=True),
    ] = ""
    rounds: Annotated[Count, Info(TRAINING, "rounds of training", "free", onboard=True)] = 10
    fraction: Annotated[
        PositiveFraction, Info(TRAINING, "fraction of the clients sampled in each round")
    ] = 1.0
    local_epochs: Annotated[
        Count,
        Info(TRAINING, "epochs that each client trains in a round", onboard=True),
    ] = 2
    batch_size: Annotated[Count, Info(TRAINING, "images in a batch", onboard=True)] = 32
    lr: Annotated[Positive, Info(TRAINING, "learning rate", onboard=True)] = 5e-4
    backbone_lr: Annotated[
        Annotated[Real, Field(ge=0)] | None,
        Info(TRAINING, "learning rate of the network below its head; 0 freezes it"),
    ] = None
    optimizer: Annotated[Literal["adamw", "adam", "sgd"], Info(TRAINING, "adamw, adam or sgd")] = (
        "adamw"
    )
    momentum: Annotated[FractionBelowOne, Info(TRAINING, "SGD's momentum")] = 0.0
    weight_decay: Annotated[Real, Field(ge=0), Info(TRAINING, "weight decay")] = 0.0
    augment: Annotated[
        Augmentations,
        Info(TRAINING, "none, or any of crop, crop-flip, flip-rotate, colour and module:function"),
    ] = "none"
    class_weights: Annotated[
        Literal["none", "balanced"], Info(TRAINING, "class weights in the loss: none or balanced")
    ] = "none"
    schedule: Annotated[
        Literal["constant", "cosine"],
        Info(TRAINING, "learning rate schedule: constant, or cosine with a warm-up"),
    ] = "constant"
    select_by: Annotated[
        str,
        Info(TRAINING, "validation metric: accuracy, balanced-accuracy, auc, loss or dice"),
    ] = "accuracy"
    patience: Annotated[
        Count | None,
        Info(TRAINING, "early stopping: evaluations without improvement; keeps the best round"),
    ] = None
    epsilon: Annotated[
        Epsilon, Info(PRIVACY, "differential privacy budget of the whole run; by default, off")
    ] = None
    delta: Annotated[
        Real, Field(ge=1e-12, lt=1), Info(PRIVACY, "delta of the privacy guarantee")
    ] = 1e-5
    clip: Annotated[
        Positive,
        Info(PRIVACY, "per-sample clipping norm, 1e-4 to 1e4; per patient if the data has a group"),
    ] = 1.0
    secure_aggregation: Annotated[
        bool, Info(PRIVACY, "let the server see only the sum of the clients' updates")
    ] = False
    seed: Annotated[
        Integer,
        Field(ge=0, lt=2**63),
        Info(TRAINING, "seed of the split, the weights and the training"),
    ] = 0
    eval_every: Annotated[Count, Info(TRAINING, "rounds between evaluations of all clients")] = 1
    positive: Annotated[
        Names, Info(REPORT, "the class or classes that count as disease, as 2,3,4", "free")
    ] = ()
    prevalence: Annotated[
        Prevalence, Info(REPORT, "also give predictive values at this prevalence, as 5%", "free")
    ] = None
    subgroups: Annotated[
        Subgroups, Info(REPORT, "columns to report by, with cut points, as sex,age:50:70", "free")
    ] = ()
    candidates: Annotated[
        Patterns, Info(COMPARE, "the methods that compare tries, as closed-form,lora", "free")
    ] = ()
    quorum: Annotated[
        PositiveFraction, Info(FAULTS, "fraction of a round's clients that must succeed", "free")
    ] = 0.5
    round_timeout: Annotated[
        Positive, Info(FAULTS, "seconds to wait for a round's replies", "free")
    ] = 3600.0
    engine: Annotated[
        Literal["ray", "inline"], Info(MACHINE, "ray or inline", "free", launcher=True)
    ] = "ray"
    workers: Annotated[
        Count | None,
        Info(
            MACHINE,
            "clients that train in parallel; by default, as many as fit",
            "free",
            launcher=True,
        ),
    ] = None
    threads: Annotated[
        Count, Field(le=1024), Info(MACHINE, "threads per client", "warn", site=True)
    ] = 1
    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps"],
        Info(MACHINE, "auto, cpu, cuda or mps", "warn", site=True),
    ] = "auto"
    precision: Annotated[Literal["fp32", "bf16"], Info(MACHINE, "fp32 or bf16", exported=True)] = (
        "fp32"
    )
    compile: Annotated[
        bool, Info(MACHINE, "use torch.compile, which compiles once per worker", "warn")
    ] = False
    report: Annotated[
        bool, Info(PLACE, "write the pages and plots, or leave them to `fl-sim report`", "free")
    ] = True
    tensorboard: Annotated[
        bool, Info(PLACE, "also write TensorBoard's events, under the run folder", "free")
    ] = False
    restarts: Annotated[
        Integer,
        Field(ge=0),
        Info(FAULTS, "maximum restarts of a crashed engine", "free", launcher=True),
    ] = 3
    ray_address: Annotated[
        str, Info(PLACE, "an existing Ray cluster to simulate on", "free", launcher=True)
    ] = ""
    federation: Annotated[
        str,
        Info(
            PLACE,
            "a server kit: run on its real sites",
            "free",
            is_path=bool,
            local=True,
            launcher=True,
        ),
    ] = ""
    site_timeout: Annotated[
        Positive, Info(FAULTS, "seconds to wait for every site to connect", "free")
    ] = 300.0
    out: Annotated[
        str,
        Info(
            PLACE,
            "the run folder; the same command with the same folder resumes",
            "free",
            is_path=bool,
            local=True,
            onboard=True,
        ),
    ] = ""

    def as_written(self) -> dict[str, Any]:
        """Return the keys and values that a TOML file would have."""
        values = self.model_dump(mode="json", exclude_none=True)
        return {dashed(key): value for key, value in values.items()}

    @property
    def has_named_clients(self) -> bool:
        """Whether the data says which client holds each image, so that clients are real sites."""
        return self.partition in ("domain", "manifest")

    @property
    def splits_by_hash(self) -> bool:
        """Whether no unit's split may depend on another unit."""
        return bool(self.epsilon or self.hash_split)

    @property
    def own_augmentation(self) -> str:
        """The `module:function` in `augment`, or ""."""
        return next((name for name in self.augment.split(",") if ":" in name), "")

    @property
    def starts_in_closed_form(self) -> bool:
        return "closed-form" in (self.head_init, self.method)

    @property
    def uses_secagg(self) -> bool:
        """Whether secure aggregation applies. Only the federated scope sums any updates."""
        return self.secure_aggregation and self.scope == "federated"

    @property
    def server_fraction(self) -> float | None:
        """The value of `server_data`, if it is a fraction and not a path."""
        return as_number(self.server_data)

    @property
    def cache_folder(self) -> Path:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return Path(self.cache_dir) if self.cache_dir else user_cache / "fl-sim"


@cache
def setting_info(key: str) -> Info:
    return next(tag for tag in Settings.model_fields[key].metadata if isinstance(tag, Info))


def keys_where(test: Callable[[Info], object]) -> tuple[str, ...]:
    """List the settings whose Info passes a test."""
    return tuple(key for key in Settings.model_fields if test(setting_info(key)))


SITE_KEYS = keys_where(lambda info: info.site)
_MODELS_OWN = ("task", "subset", "slices", "axes")
EVALUATE_KEYS = (
    *(key for key in keys_where(lambda info: info.group == DATA) if key not in _MODELS_OWN),
    *keys_where(lambda info: info.group == REPORT),
    *("epsilon", "delta", "threads", "device", "report", "out"),
    *("federation", "site_timeout", "round_timeout"),
)
LOCAL_DEFAULTS: RawSettings = {
    key: "" if key == "data" else Settings.model_fields[key].default
    for key in keys_where(lambda info: info.local)
}
"""The values that replace this machine's local settings in what is sent to another."""
ARGUMENT_KEYS = tuple(key for key in Settings.model_fields if key.endswith("_args"))
"""The settings such as `method_args`, which hold the arguments of another setting."""


def validate(raw: Mapping[str, Any]) -> Settings:
    """Return complete settings, or raise an InputError that names the wrong one."""
    try:
        return consistent(Settings(**raw))
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from error


def consistent(settings: Settings) -> Settings:
    """Return the settings, or raise an InputError if two of them conflict."""
    if settings.test_fraction + settings.val_fraction >= 1:
        raise InputError(
            f"test-fraction ({settings.test_fraction}) and val-fraction ({settings.val_fraction}) "
            "leave no images for training. Their sum must be below 1."
        )
    if settings.server_fraction is not None and not 0 < settings.server_fraction < 1:
        raise InputError(
            f"server-data = {settings.server_data}: a fraction must be between 0 and 1."
        )
    if settings.scope == "pooled" and settings.federation:
        raise InputError("scope = pooled is for simulation: on real sites, no image may leave.")
    if settings.scope != "federated" and settings.server_data:
        raise InputError(f"scope = {settings.scope} has no server to train on server-data.")
    if settings.fold and not 1 < settings.folds >= settings.fold:
        raise InputError(
            f"fold = {settings.fold} needs `folds` of {max(2, settings.fold)} or more."
        )
    if settings.folds > 1 and settings.init_from:
        raise InputError("`folds` would test on the patients who trained the model in `init-from`.")
    if settings.momentum and settings.optimizer != "sgd":
        raise InputError(f"momentum applies to the optimizer sgd, not to {settings.optimizer}.")
    return settings

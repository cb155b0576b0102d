"""The one set of settings behind flags, TOML files, `flwr run -c` and Python.

A setting is declared here alone. Flower also needs its name in pyproject.toml.
"""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fl_sim.settings.spelling import dashed, describe_invalid
from fl_sim.settings.tags import (
    DATA,
    FAULTS,
    MACHINE,
    METHOD,
    MODEL,
    PLACE,
    PRIVACY,
    SPLIT,
    TRAINING,
    About,
)
from fl_sim.settings.values import (
    Arguments,
    ByChannel,
    Count,
    DicomDecoding,
    Epsilon,
    Interpolation,
    Names,
    Part,
    Patterns,
    Positive,
    Real,
    Roles,
    Share,
    Side,
    Spread,
    Whole,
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
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, protected_namespaces=()
    )

    method: Annotated[str, About(METHOD, "a built-in method, or module:Class", exported=True)] = (
        "fedperfix"
    )
    method_args: Annotated[Arguments, About(METHOD, "as hidden=64,scale=1.5", exported=True)] = {}
    aggregator: Annotated[str, About(METHOD, "a built-in server rule, or module:Class")] = "mean"
    aggregator_args: Annotated[Arguments, About(METHOD, "as lr=0.01,tau=0.001")] = {}
    scope: Annotated[
        Literal["federated", "alone", "pooled"],
        About(
            METHOD, "federated; alone, each client by itself; or pooled, one party with all images"
        ),
    ] = "federated"
    data: Annotated[
        str,
        About(
            DATA,
            "digits, cifar10, cifar100, a MedMNIST name, or a path",
            is_path=lambda value: not is_named_data(value),
            local=True,
            site=True,
        ),
    ] = "digits"
    data_root: Annotated[
        str,
        About(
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
        About(DATA, "where decoded images are kept", "free", is_path=bool, local=True, site=True),
    ] = ""
    columns: Annotated[
        Roles,
        About(DATA, "each role's column, as path=image_id,label=dx", local=True, site=True),
    ] = {}
    image_root: Annotated[
        str,
        About(
            DATA,
            "where a manifest's images are looked for; by default, its own folder",
            is_path=bool,
            local=True,
            site=True,
        ),
    ] = ""
    exclude: Annotated[
        Patterns, About(DATA, "files to leave out, as masks,*_seg.png", local=True, site=True)
    ] = ()
    skip_unreadable: Annotated[
        bool, About(DATA, "list and leave out damaged images", "free", local=True, site=True)
    ] = False
    task: Annotated[
        str,
        About(DATA, "single-label or multi-label", site=True, exported=True),
    ] = "single-label"
    classes: Annotated[
        Names, About(DATA, "class names in label order; by default, those found")
    ] = ()
    bit_depth: Annotated[
        Whole,
        Field(ge=8, le=16),
        About(DATA, "bits in use in 16-bit image files", site=True, exported=True),
    ] = 16
    window: Annotated[
        Window | None,
        About(DATA, "centre,width for all DICOM and 16-bit images", site=True, exported=True),
    ] = None
    dicom_decoding: Annotated[
        DicomDecoding | None,
        About(DATA, "standard, or linear as in release 0.1.0; by default, as the run began"),
    ] = None
    """A resolved run has None only if that release began it."""
    subset: Annotated[Share, About(DATA, "seeded share of the images to use")] = 1.0
    partition: Annotated[
        str,
        About(
            SPLIT,
            f"{', '.join(PARTITIONS)}, or a CSV file",
            is_path=lambda value: value not in PARTITIONS,
        ),
    ] = "dirichlet"
    clients: Annotated[Count, Field(le=limits.CLIENTS), About(SPLIT, "number of clients")] = 8
    alpha: Annotated[Positive, About(SPLIT, "Dirichlet concentration; smaller is more skewed")] = (
        0.5
    )
    shards: Annotated[Count, About(SPLIT, "shards per client, for the partition shards")] = 2
    min_samples: Annotated[
        Count, About(SPLIT, "fewest images that a client may hold", onboard=True)
    ] = 10
    test_fraction: Annotated[
        Part, Field(gt=0), About(SPLIT, "share of a client's images kept for testing", onboard=True)
    ] = 0.25
    val_fraction: Annotated[
        Part, About(SPLIT, "share of a client's images kept for validation")
    ] = 0.0
    keep_splits: Annotated[
        bool, About(SPLIT, "keep the official splits of a named set or an .npz file")
    ] = False
    blind_split: Annotated[
        bool, About(SPLIT, "split without reading the labels of images that are marked as test")
    ] = False
    target: Annotated[str, About(SPLIT, "domain left out of training, for the final test")] = ""
    server_data: Annotated[
        str,
        About(
            SPLIT,
            "A2XP: the server's own images, as a path or a fraction",
            is_path=lambda value: as_number(value) is None,
            exported=True,
        ),
    ] = ""
    model: Annotated[
        str, About(MODEL, "vit_mini, a timm name, or module:function", exported=True)
    ] = "vit_mini"
    model_args: Annotated[
        Arguments, About(MODEL, "for timm, as drop_path_rate=0.1", exported=True)
    ] = {}
    weights: Annotated[
        str,
        About(
            MODEL,
            "pretrained, a Hugging Face repository, or a file or folder",
            is_path=is_weights_path,
        ),
    ] = ""
    image_size: Annotated[
        Side | None, About(MODEL, "side of the model's input; by default, the model's own")
    ] = None
    mean: Annotated[
        ByChannel | None,
        About(MODEL, "of pixels from 0 to 1, as 0.5 or r,g,b; by default, the weights' own"),
    ] = None
    std: Annotated[Spread | None, About(MODEL, "their standard deviation, likewise")] = None
    interpolation: Annotated[
        Interpolation | None,
        About(MODEL, "of resized images: bilinear or bicubic; by default, the weights' own"),
    ] = None
    head_init: Annotated[
        Literal["random", "closed-form"], About(MODEL, "random or closed-form")
    ] = "random"
    rounds: Annotated[Count, About(TRAINING, "rounds of training", "free", onboard=True)] = 10
    fraction: Annotated[Share, About(TRAINING, "share of the clients that train in each round")] = (
        1.0
    )
    local_epochs: Annotated[
        Count,
        About(TRAINING, "passes over its images that a client makes in a round", onboard=True),
    ] = 2
    batch_size: Annotated[Count, About(TRAINING, "images in a batch", onboard=True)] = 32
    lr: Annotated[Positive, About(TRAINING, "learning rate", onboard=True)] = 5e-4
    optimizer: Annotated[Literal["adamw", "adam", "sgd"], About(TRAINING, "adamw, adam or sgd")] = (
        "adamw"
    )
    momentum: Annotated[Part, About(TRAINING, "SGD's momentum")] = 0.0
    weight_decay: Annotated[Real, Field(ge=0), About(TRAINING, "weight decay")] = 0.0
    augment: Annotated[
        Literal["none", "crop", "crop-flip"], About(TRAINING, "none, crop or crop-flip")
    ] = "none"
    class_weights: Annotated[Literal["none", "balanced"], About(TRAINING, "none or balanced")] = (
        "none"
    )
    schedule: Annotated[
        Literal["constant", "cosine"], About(TRAINING, "constant, or cosine with a warm-up")
    ] = "constant"
    select_by: Annotated[
        str,
        About(TRAINING, "the validation score: accuracy, balanced-accuracy, auc or loss"),
    ] = "accuracy"
    patience: Annotated[
        Count | None,
        About(TRAINING, "evaluations without a gain before stopping at the best round"),
    ] = None
    epsilon: Annotated[
        Epsilon, About(PRIVACY, "the differential privacy of the whole run; by default, off")
    ] = None
    delta: Annotated[Real, Field(ge=1e-12, lt=1), About(PRIVACY, "the guarantee's delta")] = 1e-5
    clip: Annotated[
        Positive, About(PRIVACY, "the clipping norm of each patient or image, 1e-4 to 1e4")
    ] = 1.0
    secure_aggregation: Annotated[
        bool, About(PRIVACY, "mask the updates, so that the server sees only their sum")
    ] = False
    seed: Annotated[
        Whole,
        Field(ge=0, lt=2**63),
        About(TRAINING, "seed of the split, the weights and the training"),
    ] = 0
    eval_every: Annotated[Count, About(TRAINING, "rounds between evaluations of all clients")] = 1
    quorum: Annotated[
        Share, About(FAULTS, "share of a round's clients that must succeed", "free")
    ] = 0.5
    round_timeout: Annotated[
        Positive, About(FAULTS, "seconds to wait for a round's replies", "free")
    ] = 3600.0
    engine: Annotated[
        Literal["ray", "inline"], About(MACHINE, "ray or inline", "free", launcher=True)
    ] = "ray"
    workers: Annotated[
        Count | None,
        About(
            MACHINE, "clients at once; by default, what the machine holds", "free", launcher=True
        ),
    ] = None
    threads: Annotated[
        Count, Field(le=1024), About(MACHINE, "threads per client", "warn", site=True)
    ] = 1
    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps"],
        About(MACHINE, "auto, cpu, cuda or mps", "warn", site=True),
    ] = "auto"
    precision: Annotated[Literal["fp32", "bf16"], About(MACHINE, "fp32 or bf16", exported=True)] = (
        "fp32"
    )
    compile: Annotated[
        bool, About(MACHINE, "use torch.compile, paid for once per worker", "warn")
    ] = False
    tensorboard: Annotated[
        bool, About(PLACE, "also write TensorBoard's events, under the run folder", "free")
    ] = False
    restarts: Annotated[
        Whole,
        Field(ge=0),
        About(FAULTS, "times that a dead engine is restarted", "free", launcher=True),
    ] = 3
    ray_address: Annotated[
        str, About(PLACE, "an existing Ray cluster to simulate on", "free", launcher=True)
    ] = ""
    federation: Annotated[
        str,
        About(
            PLACE,
            "a server kit: run on its real sites",
            "free",
            is_path=bool,
            local=True,
            launcher=True,
        ),
    ] = ""
    site_timeout: Annotated[
        Positive, About(FAULTS, "seconds to wait for every site to connect", "free")
    ] = 300.0
    out: Annotated[
        str,
        About(
            PLACE,
            "the run folder; the same command with the same folder resumes",
            "free",
            is_path=bool,
            local=True,
            onboard=True,
        ),
    ] = ""

    def as_written(self) -> dict[str, Any]:
        """With the keys and values that a TOML file would have."""
        values = self.model_dump(mode="json", exclude_none=True)
        return {dashed(key): value for key, value in values.items()}

    @property
    def names_sites(self) -> bool:
        """Whether the data says which client holds each image, so that clients are real sites."""
        return self.partition in ("domain", "manifest")

    @property
    def starts_in_closed_form(self) -> bool:
        return "closed-form" in (self.head_init, self.method)

    @property
    def uses_secagg(self) -> bool:
        """In another scope, nothing is summed."""
        return self.secure_aggregation and self.scope == "federated"

    @property
    def server_fraction(self) -> float | None:
        return as_number(self.server_data)

    @property
    def cache_folder(self) -> Path:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return Path(self.cache_dir) if self.cache_dir else user_cache / "fl-sim"


@cache
def about(key: str) -> About:
    return next(tag for tag in Settings.model_fields[key].metadata if isinstance(tag, About))


def keys_where(test: Callable[[About], object]) -> tuple[str, ...]:
    return tuple(key for key in Settings.model_fields if test(about(key)))


SITE_KEYS = keys_where(lambda tags: tags.site)
LOCAL_DEFAULTS: RawSettings = {
    key: "" if key == "data" else Settings.model_fields[key].default
    for key in keys_where(lambda tags: tags.local)
}
"""What another machine has in the place of this one's."""
ARGUMENT_KEYS = tuple(key for key in Settings.model_fields if key.endswith("_args"))
"""Each belongs to the setting that it is named after."""


def validate(raw: Mapping[str, Any]) -> Settings:
    try:
        return consistent(Settings(**raw))
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from error


def consistent(settings: Settings) -> Settings:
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
    if settings.momentum and settings.optimizer != "sgd":
        raise InputError(f"momentum applies to the optimizer sgd, not to {settings.optimizer}.")
    return settings

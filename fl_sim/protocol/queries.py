"""The questions that the server can put to real sites outside any run, and their answers."""

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.job import Job
from fl_sim.protocol.record import Record

if TYPE_CHECKING:
    from fl_sim.protocol.messages import SiteInfo

QUERY_KINDS = ("score", "statistics", "model")
"""The instructions of `fl-sim evaluate` and `data`, and `compare`'s for a site's own model."""

_Count = Annotated[int, Field(ge=0)]


class ModelSpec(Record):
    """All that is needed to rebuild an exported model and to score it, apart from its weights."""

    job: Job
    phase: str
    client: str
    stored_size: int = Field(ge=1, le=2048)
    """The size at which image files are decoded for it."""
    threshold: tuple[tuple[int, ...], float] | None = None
    """Its positive classes, and the summed probability from which it calls an image positive."""
    runs: tuple[str, ...] = Field(max_length=1000)
    """The ids of all the runs that trained it. One that is not known is ""."""
    weights_hash: str = ""


class Query(Record):
    """The part of an instruction that belongs to one of the QUERY_KINDS."""

    models: tuple[ModelSpec, ...] = Field(default=(), max_length=2)
    run: str = ""
    """The run in which the site trained the model that is asked for."""
    is_dry_run: bool = False
    """Whether the site only says if it would answer, so that none spends before all agree."""


class LeftOut(Record):
    """How many images and patients were not scored, because a model had seen them."""

    images: _Count = 0
    patients: _Count = 0


class Cohort(Record):
    """A description of one site's images. A count that the site withholds is None."""

    images: _Count | None
    patients: _Count | None
    """It is None if the data names no patients."""
    classes: dict[str, _Count | None]
    sizes: tuple[_Count | None, ...] = ()
    """The counts in each bin of the images' longer sides."""
    median_size: tuple[_Count, _Count] | None = None
    intensities: tuple[float, ...] = ()
    """The share of the pixels in each bin of grey levels."""
    grey: _Count | None = None
    """The number of images that have no colour."""
    noise: float = 0
    """The standard deviation of the noise in each count. Noised counts are of units."""


PutQuery = Callable[[str, Job, Query, Tensors], dict[str, "SiteInfo"]]
"""A function that sends a kind of query, and any tensors, to the sites, and gets their answers."""


def pack_models(weights: list[Tensors]) -> Tensors:
    """Put several models' tensors in one mapping, as the one type that the flat wire carries."""
    return {
        f"{number}/{name}": tensor.astype(np.float32, copy=False)
        for number, tensors in enumerate(weights)
        for name, tensor in tensors.items()
    }


def unpack_model(packed: Tensors, number: int) -> Tensors:
    prefix = f"{number}/"
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in packed.items()
        if name.startswith(prefix)
    }


def weights_hash(tensors: Tensors) -> str:
    """Hash a model's tensors, so that an approval is for those and no others."""
    hashed = hashlib.sha256()
    for name in sorted(tensors):
        hashed.update(f"{name}{tensors[name].shape}".encode())
        hashed.update(np.ascontiguousarray(tensors[name], np.float32).data)
    return hashed.hexdigest()

"""Hashes by which a resumed run, or a site, shows that it has the same weights."""

import hashlib
from functools import cache
from pathlib import Path

from fl_sim.data.sources.listing import file_stamp
from fl_sim.models import own_network
from fl_sim.models.locations import weights_files
from fl_sim.models.naming import is_own
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import TensorSpec
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import is_weights_file
from fl_sim.training.method import Method
from fl_sim.training.phases import Outline
from fl_sim.utils.errors import InputError
from fl_sim.utils.seeds import digest


def argument_files(settings: Settings) -> dict[str, str]:
    """Select the `method-args` that name a file of weights."""
    return {name: value for name, value in settings.method_args.items() if is_weights_file(value)}


def specs_digest(tensors: dict[str, TensorSpec]) -> str:
    return digest({name: spec.model_dump() for name, spec in tensors.items()})


def weights_fingerprint(method: Method, job: Job) -> str:
    """Hash the pretrained weights, and the code and initial weights of a user's own network."""
    sources = method.pretrained_weights(Outline.of(job))
    files = [file_digest(file) for source in sources for file in weights_files(*source)]
    if not is_own(job.settings.model):
        return digest(files)
    own_network.add_import_root(job.model_root)
    call = job.settings.model, job.settings.model_args, len(job.classes)
    return digest(files, own_network.code_hash(*call), own_network.initial_weights_hash(*call))


def describe_weights(settings: Settings) -> str:
    if is_own(settings.model):
        return f"the code or the first weights of {settings.model}"
    return f"the weights {settings.weights}"


def file_digest(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"the file {path} does not exist.")
    return _stamped_digest(path, file_stamp(path))


@cache
def _stamped_digest(path: Path, stamp: str) -> str:
    """Hash a file. `stamp` is only in the cache's key, so that a changed file is read again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

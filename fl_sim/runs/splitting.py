"""From settings to each simulated client's images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_sim.basics.errors import InputError
from fl_sim.basics.names import name_key
from fl_sim.data.checks.pixels import WINDOW_UNUSED
from fl_sim.data.checks.splits import warnings_about
from fl_sim.data.image_files import Decoding
from fl_sim.data.partitions.dealing import partition, split_server
from fl_sim.data.selections import ClientData, Selection, pool_of, select
from fl_sim.data.sources import LAYOUT_KEYS, open_images
from fl_sim.protocol.plan import POOL, SERVER
from fl_sim.settings.fields import LOCAL_DEFAULTS, PARTITIONS, Settings
from fl_sim.settings.values import is_named_data
from fl_sim.training.inputs import open_for_model, require_known_classes

_OF_WHAT_WAS_NOT_READ = ("skipped ", "ignored ", "took ")
"""A source's other notes say that its images or labels may be misread."""


@dataclass(frozen=True)
class Split:
    settings: Settings
    classes: tuple[str, ...]
    image_size: int
    clients: dict[str, ClientData]
    server: ClientData
    notes: list[str]
    warnings: list[str]

    def everyone(self) -> dict[str, ClientData]:
        return {**self.clients, SERVER: self.server}

    def parties(self) -> dict[str, ClientData]:
        pooled = self.settings.scope == "pooled"
        return self.everyone() | ({POOL: pool_of(self.clients)} if pooled else {})


def split_data(settings: Settings) -> Split:
    images, side = open_for_model(settings)
    samples = images.samples(settings.keep_splits)
    given = settings.model_fields_set
    if samples.clients is not None and "partition" not in given:
        settings = settings.model_copy(update={"partition": "manifest"})
    classes = settings.classes or tuple(images.classes)
    require_known_classes(images, classes, settings.data, settings)
    if len(classes) < 2:
        raise InputError(
            f"{settings.data} has only the class '{classes[0]}'. Classifying needs two or more."
        )
    if images.left_out and settings.partition not in PARTITIONS:
        raise InputError(
            f"{images.left_out:,} of the images in {settings.data} are left out, which would shift "
            "the partition file's indices. Give each image's client in a manifest instead."
        )
    dealt = partition(samples, settings)
    if POOL in dealt.clients:
        raise InputError(f"'{POOL}' cannot name a client. Rename it.")
    clients = {name: select(images, split) for name, split in dealt.clients.items()}
    server = select(images, dealt.server) | servers_own_images(settings, side, classes)
    notes = [note for note in images.notes if note.startswith(_OF_WHAT_WAS_NOT_READ)]
    warnings = [note for note in images.notes if note not in notes]
    warnings += warnings_about({**clients, SERVER: server})
    if settings.window and "path" not in images.columns:
        warnings.append(WINDOW_UNUSED)
    if is_named_data(settings.data) and Path(settings.data).is_dir():
        notes.append(
            f"this is the named set {settings.data}. For the folder, write ./{settings.data}."
        )
    listed = images.columns.get("client")
    if settings.partition.startswith("domain") and listed not in (
        None,
        images.columns.get("domain"),
    ):
        notes.append(
            f"the partition is {settings.partition}, so the column `client` is not used. "
            "To keep those clients, set `partition` to manifest."
        )
    if "clients" in given and settings.clients != len(clients):
        notes.append(f"clients = {settings.clients} is ignored: this partition has {len(clients)}.")
    settings = settings.model_copy(update={"clients": len(clients)})
    return Split(settings, classes, side, clients, server, notes, warnings)


def servers_own_images(settings: Settings, side: int, classes: tuple[str, ...]) -> ClientData:
    """The train and val splits of `server-data`, if it is a path."""
    if not settings.server_data or settings.server_fraction:
        return {}
    if Path(settings.server_data).suffix.lower() != Path(settings.data).suffix.lower():
        settings = settings.model_copy(update={key: LOCAL_DEFAULTS[key] for key in LAYOUT_KEYS})
    images = open_images(settings.server_data, Decoding.of(settings, side), settings)
    require_known_classes(images, classes, settings.server_data, settings)
    samples = images.samples(settings.keep_splits)
    held = np.arange(len(samples.labels))
    if settings.target and samples.domains is not None:
        held = held[[name_key(domain) != name_key(settings.target) for domain in samples.domains]]
    split = split_server(samples, held, settings)
    if not len(split.train):
        raise InputError(
            f"server-data {settings.server_data} has no training images outside the target."
        )
    return {"train": Selection(images, split.train), "val": Selection(images, split.val)}

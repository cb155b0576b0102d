"""Splitting a simulation's data among its clients, and checking the result."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.checks.duplicates import Duplicates
from fl_sim.data.checks.patients import diagnose_patients, refuse_ids_in_two_splits
from fl_sim.data.checks.pixels import WINDOW_UNUSED
from fl_sim.data.checks.splits import diagnose_clients, diagnose_earlier_split
from fl_sim.data.cohort import CohortCounter
from fl_sim.data.partitions.partitioning import partition, split_server
from fl_sim.data.partitions.samples import UNDECIDED
from fl_sim.data.selections import ClientData, Selection, fingerprint, pool_of, select, whole
from fl_sim.data.sources.image_files import Decoding
from fl_sim.data.sources.registry import LAYOUT_KEYS, open_images
from fl_sim.data.split_record import SplitRecord
from fl_sim.data.subgroups import Subgroups, read_subgroups
from fl_sim.protocol.job import ExampleKind
from fl_sim.protocol.plan import POOL, SERVER
from fl_sim.protocol.queries import Cohort
from fl_sim.runs.folder import RunFolder
from fl_sim.settings.fields import LOCAL_DEFAULTS, PARTITIONS, Settings
from fl_sim.settings.values import is_named_data
from fl_sim.tasks.registry import task_for
from fl_sim.training.inputs import open_for_model
from fl_sim.utils.diagnostics import Diagnostic, messages
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.names import name_key


@dataclass(frozen=True)
class Split:
    """The images of each client and of the server, with what the data checks found."""

    settings: Settings
    classes: tuple[str, ...]
    image_size: int
    clients: dict[str, ClientData]
    server: ClientData
    diagnostics: list[Diagnostic]
    duplicates: Duplicates
    subgroups: Subgroups
    earlier: SplitRecord | None
    """The split of the run that `init-from` names, which this one keeps."""

    @property
    def cache(self) -> ImageCache:
        """The decoded images of `data`, from which the clients' and the target's are selected."""
        return self.server["test"].cache

    @property
    def notes(self) -> list[str]:
        return messages(self.diagnostics, "note")

    @property
    def warnings(self) -> list[str]:
        return messages(self.diagnostics, "warning")

    @cached_property
    def patients(self) -> int | None:
        """The number of patients among the clients and the target, if the data names them."""
        if "group" not in self.cache.columns:
            return None
        selections = [images for data in self.clients.values() for images in data.values()]
        selections.append(self.server["test"])
        return len(np.unique(np.concatenate([images.patients() for images in selections])))

    @property
    def patients_by_client(self) -> dict[str, int]:
        if self.patients is None:
            return {}
        return {name: len(np.unique(whole(data).patients())) for name, data in self.clients.items()}

    @cached_property
    def cohorts(self) -> dict[str, Cohort]:
        return {
            name: CohortCounter(whole(data), self.classes).exact()
            for name, data in self.clients.items()
        }

    def everyone(self) -> dict[str, ClientData]:
        return {**self.clients, SERVER: self.server}

    def parties(self) -> dict[str, ClientData]:
        """Return everyone's images, and under `scope` pooled also the pool's."""
        parties = self.everyone()
        if self.settings.scope == "pooled":
            parties[POOL] = pool_of(self.clients)
        return parties


def split_data(settings: Settings) -> Split:
    """Open the images, partition them among the clients, and run the data checks."""
    # The earlier split is read first, since decoding changed data deletes the earlier images.
    earlier = recorded_split(RunFolder(Path(settings.init_from))) if settings.init_from else None
    images, image_size = open_for_model(settings)
    require_bags_if_needed(settings, images.example_kind)
    samples = images.samples_for(settings)
    given = settings.model_fields_set
    if samples.clients is not None and "partition" not in given:
        settings = settings.model_copy(update={"partition": "manifest"})
    task = task_for(settings)
    classes = task.output_names(images, settings)
    if images.left_out and settings.partition not in PARTITIONS:
        raise InputError(
            f"{images.left_out:,} of the images in {settings.data} are left out, which would shift "
            "the partition file's indices. Give each image's client in a manifest instead."
        )
    paths = images.columns.get("path", ())
    if not settings.fold:
        refuse_ids_in_two_splits(samples, paths, settings)
    earlier_splits = earlier.splits_of(images) if earlier else None
    partitioned = partition(samples, settings, earlier_splits)
    if POOL in partitioned.clients:
        raise InputError(f"'{POOL}' cannot name a client. Rename it.")
    clients = {name: select(images, split) for name, split in partitioned.clients.items()}
    server = select(images, partitioned.server) | load_server_data(settings, image_size, classes)
    duplicates = Duplicates({**clients, SERVER: server})
    diagnostics = [
        *images.diagnostics,
        *diagnose_patients(samples, paths, settings),
        *task.split_diagnostics(images, clients, classes, settings),
        *duplicates.diagnostics(),
        *diagnose_clients(clients),
        *_settings_diagnostics(images, settings, len(clients)),
        *_diagnose_selection([*clients.values(), server], settings),
    ]
    if settings.init_from:
        diagnostics += diagnose_earlier_split(samples, earlier_splits, partitioned.server.test)
    subgroups = read_subgroups(images, settings, task)
    settings = settings.model_copy(update={"clients": len(clients)})
    return Split(
        settings, classes, image_size, clients, server, diagnostics, duplicates, subgroups, earlier
    )


def require_bags_if_needed(settings: Settings, kind: ExampleKind) -> None:
    """Refuse the settings that do not suit this kind of example."""
    if kind != "volume" and (settings.slices or settings.axes):
        raise InputError("`slices` and `axes` are for volumes, and the data has none.")
    if kind == "image" and settings.pooling == "attention":
        raise InputError(
            "pooling = attention is for bags, and each image here is an example of its own. Name "
            "the column that joins them, as in `--columns bag=study`."
        )
    if kind != "image" and settings.own_augmentation and task_for(settings).pools_bags:
        raise InputError("an `augment` of your own may change targets, which a bag's images lack.")


def recorded_split(folder: RunFolder) -> SplitRecord | None:
    """Find which patients were in which split of a simulation, if that can still be known."""
    plan = folder.read_plan() if folder.plan_file.is_file() else None
    if not plan or plan.settings.federation:
        return None
    record = SplitRecord.load(folder.path, plan.job.run_id)
    if record or plan.job.ancestors:
        return record
    with suppress(
        InputError, MachineError
    ):  # an earlier release's run, whose data may be unchanged
        split = split_data(plan.settings.model_copy(update={"subgroups": ()}))
        hashes = {f"images of {name}": fingerprint(data) for name, data in split.clients.items()}
        if hashes.items() <= plan.fingerprints.items():
            return SplitRecord.of(split.everyone(), plan.job.run_id)
    return None


def _settings_diagnostics(
    images: ImageCache, settings: Settings, clients: int
) -> Iterator[Diagnostic]:
    has_own_split = (images.samples(settings.keep_splits).splits != UNDECIDED).any()
    if settings.fold and has_own_split:
        text = "`folds` tests every patient once, so the data's own split is not used."
        yield Diagnostic.note("unused-split", text)
    if settings.window and "path" not in images.columns:
        yield WINDOW_UNUSED
    if is_named_data(settings.data) and Path(settings.data).is_dir():
        text = f"this is the named set {settings.data}. For the folder, write ./{settings.data}."
        yield Diagnostic.note("named-set", text, data=f"./{settings.data}")
    has_other_clients = images.columns.get("client") not in (None, images.columns.get("domain"))
    if settings.partition.startswith("domain") and has_other_clients:
        text = (
            f"the partition is {settings.partition}, so the column `client` is not used. "
            "To keep those clients, set `partition` to manifest."
        )
        yield Diagnostic.note("unused-clients", text, partition="manifest")
    for key, used_by in (("alpha", ("dirichlet", "domain-dirichlet")), ("shards", ("shards",))):
        is_changed = getattr(settings, key) != Settings.model_fields[key].default
        if is_changed and settings.partition not in used_by:
            text = f"`{key}` is ignored: it is for the partition {used_by[0]}."
            yield Diagnostic.note("ignored-setting", text)
    if "clients" in settings.model_fields_set and settings.clients != clients:
        text = f"clients = {settings.clients} is ignored: this partition has {clients}."
        yield Diagnostic.note("ignored-setting", text)


def _diagnose_selection(parties: list[ClientData], settings: Settings) -> Iterator[Diagnostic]:
    defaults = (
        task_for(settings).default_settings()["select_by"],
        Settings.model_fields["select_by"].default,
    )
    is_changed = settings.select_by not in defaults
    if is_changed and not any(len(data["val"]) for data in parties):
        text = "`select-by` is ignored: there are no validation images. Set `val-fraction`."
        yield Diagnostic.note("ignored-setting", text)


def load_server_data(settings: Settings, image_size: int, classes: tuple[str, ...]) -> ClientData:
    """Load the train and val splits of `server-data`, if it is a path."""
    if not settings.server_data or settings.server_fraction:
        return {}
    if Path(settings.server_data).suffix.lower() != Path(settings.data).suffix.lower():
        settings = settings.model_copy(update={key: LOCAL_DEFAULTS[key] for key in LAYOUT_KEYS})
    task = task_for(settings)
    images = open_images(settings.server_data, Decoding.of(settings, image_size), settings, task)
    task.check_labels(images, classes, settings.server_data, settings)
    samples = images.samples(settings.keep_splits)
    indices = np.arange(len(samples.labels))
    if settings.target and samples.domains is not None:
        indices = indices[
            [name_key(domain) != name_key(settings.target) for domain in samples.domains]
        ]
    split = split_server(samples, indices, settings)
    if not len(split.train):
        raise InputError(
            f"server-data {settings.server_data} has no training images outside the target."
        )
    return {"train": Selection(images, split.train), "val": Selection(images, split.val)}

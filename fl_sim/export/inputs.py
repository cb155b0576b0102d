"""The examples that `fl-sim predict` finds in the files and folders that it is given."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fl_sim.data.sources.bags import as_series, only_one_kind
from fl_sim.data.sources.examples import is_volume
from fl_sim.data.sources.file_search import describe_skipped, images_under, without_image_suffix
from fl_sim.data.sources.listing import ImageFile, joined_files, on_disk
from fl_sim.data.sources.nnunet import with_channels
from fl_sim.protocol.job import ExampleKind
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import natural_order

log = logging.getLogger("fl_sim")

_WHAT_IS_A_VOLUME = (
    " A volume is a .nii or .nii.gz file, a multi-frame DICOM file, or DICOM slices that have "
    "one SeriesInstanceUID and a position each."
)


class Input(NamedTuple):
    file: ImageFile
    stem: str
    """Its path within the folder that was given, without a suffix. A mask is named after it."""


def find_inputs(paths: list[str], kind: ExampleKind, by_folder: bool = False) -> list[Input]:
    """List the examples, as the kind that a model was trained on, or each folder's as one bag."""
    files, folders = [], {}
    for path in paths:
        for file in _files_at(path):
            files.append(file)
            folders[file.location] = path if os.path.isdir(path) else os.path.dirname(path)
    cases = with_channels(files)
    stems = {file.location: stem for file, stem in cases}
    files = [file for file, _ in cases]
    if kind != "image":
        joined, diagnostics = as_series(files, keep_folder=False)
        files = [file for file, _ in joined]
        for diagnostic in diagnostics:
            log.warning("%s", diagnostic.message)
        _warn_of_partial_series(files, set(paths))
    _check_kind(files, kind)
    if by_folder:
        return [Input(bag, "") for bag in _by_folder(files)]
    return [
        Input(file, _stem(file, folders[file.location], stems[file.location])) for file in files
    ]


def _files_at(path: str) -> list[ImageFile]:
    if not os.path.isdir(path):
        return [on_disk(Path(path), path)]
    images, skipped = images_under(Path(path))
    images = only_one_kind(images, skipped)
    if not images:
        raise InputError(f"the folder {path} has no images.")
    for note in describe_skipped(skipped):
        log.warning("%s: %s", path, note.message)
    return [replace(image, name=os.path.join(path, image.name)) for image in images]


def _warn_of_partial_series(files: list[ImageFile], paths: set[str]) -> None:
    """Warn of a series whose files were named one by one, with others of their folder left out."""
    for series in (file for file in files if file.kind == "series" and len(file.parts) > 1):
        folder, suffix = os.path.dirname(series.parts[0].name), Path(series.parts[0].name).suffix
        if series.parts[0].name not in paths:
            continue
        alike = [name for name in os.listdir(folder or ".") if Path(name).suffix == suffix]
        omitted = [name for name in alike if os.path.join(folder, name) not in paths]
        if omitted:
            log.warning(
                "%s is made of the %d files that were given, and its folder has %d more.",
                *(series.name, len(series.parts), len(omitted)),
            )


def _stem(file: ImageFile, folder: str, case: str) -> str:
    within = os.path.relpath(file.name, folder or ".")
    if within == ".":  # the folder is itself one series
        return Path(file.name).resolve().name
    return os.path.join(os.path.dirname(within), case) if case else without_image_suffix(within)


def _check_kind(files: list[ImageFile], kind: ExampleKind) -> None:
    others = [file.name for file in files if file.size and is_volume(file) != (kind == "volume")]
    if others:
        trained_on, given = (
            ("volumes", "2D images") if kind == "volume" else ("2D images", "volumes")
        )
        hint = _WHAT_IS_A_VOLUME if kind == "volume" else ""
        raise InputError(
            f"this model was trained on {trained_on}, and these are {given}: "
            f"{listing(others)}.{hint}"
        )


def _by_folder(files: list[ImageFile]) -> list[ImageFile]:
    """Make one bag of each folder's images."""
    by_folder: dict[str, dict[str, ImageFile]] = {}
    for file in files:
        by_folder.setdefault(os.path.dirname(file.name), {})[file.name] = file
    return [
        joined_files("bag", folder or ".", [own[name] for name in natural_order(own)])
        for folder, own in by_folder.items()
    ]

"""Joining listed files into examples: DICOM slices into series, and images into bags."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fl_sim.data.decoding.decoded import MissingDecoderError
from fl_sim.data.decoding.dicom_series import Series, find_series
from fl_sim.data.decoding.nifti import is_nifti_name
from fl_sim.data.sources.columns import SERIES_ID
from fl_sim.data.sources.examples import is_volume
from fl_sim.data.sources.file_search import is_picture_name
from fl_sim.data.sources.listing import Entries, ImageFile, joined_files
from fl_sim.protocol.job import ExampleKind
from fl_sim.settings.fields import Settings
from fl_sim.utils import limits
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, natural_order, unify

_FILES_TRIED = 8


class Joined(NamedTuple):
    """One example's file, and the positions of the listed files that it was made of."""

    file: ImageFile
    rows: list[int]


class _Folder(NamedTuple):
    """One folder's examples, and the names of the files in it that are skipped."""

    examples: list[Joined]
    localizers: list[str]
    strays: list[str]


def kind_of(files: Sequence[ImageFile]) -> ExampleKind:
    members = (
        member for file in files for member in (file.parts if file.kind == "bag" else [file])
    )
    if any(map(is_volume, members)):
        return "volume"
    return "bag" if any(file.kind == "bag" for file in files) else "image"


def wants_series(files: Sequence[ImageFile], settings: Settings) -> bool:
    """Say whether DICOM slices make up volumes. By default, each is an image of its own."""
    if (
        settings.slices
        or settings.axes
        or settings.columns.get("bag")
        or any(map(is_volume, files))
    ):
        return True
    return _make_a_volume(files[:1])  # one file does if it has several frames


def diagnose_slices(files: Sequence[ImageFile]) -> list[Diagnostic]:
    """Point out DICOM slices that are read as images of their own."""
    if not _make_a_volume(files[:_FILES_TRIED]):
        return []
    text = (
        "these DICOM files are slices of series, and each is taken as an image of its own. To make "
        "each series one example, give `--slices all`."
    )
    return [Diagnostic.note("separate-slices", text, slices="all")]


def _make_a_volume(files: Sequence[ImageFile]) -> bool:
    try:
        found, _ = find_series([file for file in files if not is_picture_name(file.name)])
    except MissingDecoderError:  # decoding says so, with the names of the files
        return False
    return any(not series.is_localizer for series in found)


def as_series(
    files: Sequence[ImageFile], keep_folder: bool
) -> tuple[list[Joined], list[Diagnostic]]:
    """Join each folder's DICOM files into series.

    A folder's only series takes the folder's name, unless `keep_folder` is true.
    """
    by_folder: dict[str, dict[int, ImageFile]] = {}
    for row, file in enumerate(files):
        by_folder.setdefault(os.path.dirname(file.name), {})[row] = file
    joined, localizers, strays = [], [], []
    for folder, own_files in by_folder.items():
        contents = _sort_folder(folder, own_files, keep_folder)
        joined += contents.examples
        localizers += contents.localizers
        strays += contents.strays
    return sorted(joined, key=lambda one: min(one.rows)), list(_diagnose(localizers, strays))


def _sort_folder(folder: str, files: dict[int, ImageFile], keep_folder: bool) -> _Folder:
    """Find the series among one folder's files, which are given by their rows."""
    pictures = {row for row, file in files.items() if is_picture_name(file.name)}
    rows = {
        file.location: row
        for row, file in files.items()
        if not (file.parts or is_volume(file) or row in pictures)
    }
    try:
        found, others = find_series([files[row] for row in rows.values()])
    except MissingDecoderError as error:
        raise InputError(f"{error}.") from error
    if not found:
        return _Folder([Joined(file, [row]) for row, file in files.items()], [], [])
    volumes = [series for series in found if not series.is_localizer]
    examples = []
    for series, name in zip(volumes, _names(folder, volumes, keep_folder), strict=True):
        own_rows = [rows[file.location] for file in series.files]
        examples.append(Joined(joined_files("series", name, series.files), own_rows))
    strays = [file.name for file in others]
    for row, file in files.items():
        if volumes and row in pictures:
            strays.append(file.name)
        elif rows.get(file.location) != row:
            examples.append(Joined(file, [row]))
    localizers = [file.name for series in found if series.is_localizer for file in series.files]
    return _Folder(examples, localizers, strays)


def _names(folder: str, volumes: list[Series], keep_folder: bool) -> list[str]:
    """Name a folder's series: a multi-frame file as itself, and others by their descriptions."""
    names, seen = [], Counter[str]()
    for series in volumes:
        if len(series.files) == 1:
            names.append(series.files[0].name)
        elif len(volumes) == 1 and folder and not keep_folder:
            names.append(folder)
        else:
            words = "".join(c if c.isalnum() else "-" for c in series.description) or "series"
            seen[words] += 1
            names.append(os.path.join(folder, f"{words}-{seen[words]}"))
    return names


def _diagnose(localizers: list[str], strays: list[str]) -> Iterator[Diagnostic]:
    if localizers:
        text = f"skipped {len(localizers):,} localizer images: {listing(localizers)}."
        yield Diagnostic.note("localizers", text)
    if strays:
        text = (
            f"skipped {len(strays):,} files that lie beside a series and are no part of one: "
            f"{listing(strays)}. If one is a damaged slice, its volume is cut short."
        )
        yield Diagnostic.warning("outside-series", text)


def only_one_kind(files: list[ImageFile], skipped: dict[str, str]) -> list[ImageFile]:
    """Keep a folder's NIfTI files or its pictures, whichever are more, and note the others."""
    volumes = [file for file in files if is_nifti_name(file.name)]
    pictures = [file for file in files if is_picture_name(file.name)]
    has_more_pictures = len(pictures) > len(volumes)
    fewer = {file.name for file in (volumes if has_more_pictures else pictures)}
    reason = "volumes among pictures" if has_more_pictures else "pictures among volumes"
    skipped |= dict.fromkeys(fewer, reason)
    return [file for file in files if file.name not in fewer]


def with_series(entries: Entries, settings: Settings) -> Entries:
    """Join a manifest's DICOM files into series, unless each has a mask of its own."""
    masks = [mask.file for own in entries.masks or () for mask in own]
    if masks and not any(map(is_volume, masks)):
        return entries
    if not (masks or "bag" in entries.columns or wants_series(entries.files, settings)):
        return replace(entries, diagnostics=entries.diagnostics + diagnose_slices(entries.files))
    joined, diagnostics = as_series(entries.files, keep_folder=False)
    merged = _merged(entries, joined, "series")
    return replace(merged, diagnostics=entries.diagnostics + diagnostics)


def with_bags(entries: Entries, settings: Settings) -> Entries:
    """Join the entries that have one value of the role `bag`."""
    columns = dict(entries.columns)
    names = unify(columns.pop("bag", []))
    entries = replace(entries, columns=columns)
    if not names or name_key(settings.columns.get("bag", "")) == name_key(SERIES_ID):
        return entries
    rows_by_bag: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows_by_bag.setdefault(name, []).append(row)
    if entries.masks and any(map(is_volume, entries.files)):
        for name in (name for name, rows in rows_by_bag.items() if len(rows) > 1):
            raise InputError(
                f"the bag '{name}' has several volumes, and each volume's mask is scored by "
                "itself. To keep them in one split, make that column the `group`."
            )
        return entries
    joined = []
    for name, rows in rows_by_bag.items():
        if len(rows) > limits.BAG_IMAGES:
            raise InputError(
                f"the bag '{name}' has {len(rows):,} images; the limit is {limits.BAG_IMAGES:,}."
            )
        by_name = {entries.files[row].name: row for row in rows}
        ordered = [by_name[path] for path in natural_order(by_name)]
        members = [entries.files[row] for row in ordered]
        joined.append(Joined(joined_files("bag", name, members), ordered))
    merged = _merged(entries, joined, "bag")
    if entries.masks:
        merged.masks = [
            tuple(
                mask._replace(member=member)
                for member, row in enumerate(rows)
                for mask in entries.masks[row]
            )
            for _, rows in joined
        ]
    return merged


def _merged(entries: Entries, joined: list[Joined], what: str) -> Entries:
    """Keep one entry for each example, whose files must agree in all that is said of them."""
    labels = [frozenset(one) if isinstance(one, tuple) else name_key(one) for one in entries.labels]
    facts: dict[str, Sequence[Any]] = {"label": labels, "split": entries.splits}
    facts |= {role: list(map(name_key, values)) for role, values in entries.columns.items()}
    for file, rows in joined:
        for role, values in facts.items():
            other = next((row for row in rows if values[row] != values[rows[0]]), None)
            if other is not None:
                raise InputError(
                    f"the {what} '{file.name}' has two {role}s, in {entries.files[rows[0]].name} "
                    f"and {entries.files[other].name}. It is one example, and needs one. If these "
                    "are two, tell them apart, as with `--columns bag={patient}-{study}`, or for "
                    "folders `bag={folder2}-{folder3}`."
                )
    merged = entries.only([rows[0] for _, rows in joined])
    attributes = {
        name: [" / ".join(sorted({values[row] for row in rows})) for _, rows in joined]
        for name, values in entries.attributes.items()
    }
    files = [file for file, _ in joined]
    return replace(merged, files=files, left_out=entries.left_out, attributes=attributes)

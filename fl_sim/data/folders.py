"""Images in `[<domain>/]<class>/` folders, on disk or in a zip file, with any split folders."""

import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NoReturn

from fl_sim.basics.errors import InputError
from fl_sim.basics.names import name_key
from fl_sim.data.decoding import IMAGE_SUFFIXES, is_dicom
from fl_sim.data.image_files import Decoding, from_files
from fl_sim.data.listing import ImageFile, Source, on_disk
from fl_sim.data.partitions.samples import TRAIN, UNDECIDED, split_code

_SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "dicomdir", "@eadir", "$recycle.bin")
_LAYOUTS = "Use <class>/ or <domain>/<class>/ folders, or list the images in a CSV manifest."

DISJOINT_CLASSES = (
    "the folders were read as <domain>/<class>/, but no two domains share a class. If they are "
    "<class>/<patient>/, list the images in a CSV manifest, with the patient as `group`."
)

Place = tuple[str, ...]


def images_under(root: Path) -> tuple[list[ImageFile], Counter[str]]:
    """The image files in path order, and how many others were skipped for each reason."""
    images = []
    skipped: Counter[str] = Counter()
    for file in sorted(_walk(root) if root.is_dir() else _unzip(root), key=lambda file: file.name):
        if reason := _reason_to_skip(file):
            skipped[reason] += 1
        else:
            images.append(file)
    return images, skipped


def describe_skipped(skipped: Counter[str]) -> list[str]:
    counts = ", ".join(f"{count} {reason}" for reason, count in sorted(skipped.items()))
    return [f"skipped {skipped.total()} files: {counts}."] if skipped else []


def folder_source(root: Path, decoding: Decoding) -> Source:
    images, skipped = images_under(root)
    found = [(tuple(file.name.split("/")[:-1]), file) for file in images]
    meanings = _interpret(root, {place for place, _ in found})
    skipped.update("outside the class folders" for place, _ in found if place not in meanings)
    files = [file for place, file in found if place in meanings]
    if not files:
        raise InputError(f"{root} has no images in class folders. {_LAYOUTS}")
    domains, labels, splits = zip(
        *(meanings[place] for place, _ in found if place in meanings), strict=True
    )
    notes = describe_skipped(skipped)
    pairs = {(name_key(domain), name_key(label)) for domain, label, _ in meanings.values()}
    if len({domain for domain, _ in pairs}) > 1 and len({label for _, label in pairs}) == len(
        pairs
    ):
        notes.append(DISJOINT_CLASSES)
    columns = {"domain": list(domains)} if domains[0] else {}
    return from_files(root, files, list(labels), list(splits), columns, notes, decoding)


def _walk(root: Path) -> Iterator[ImageFile]:
    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"cannot read the folder {error.filename}: {error.strerror}.")

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        # A link to a folder above would be followed for ever.
        subfolders[:] = [
            name
            for name in subfolders
            if not (
                (here / name).is_symlink()
                and here.resolve().is_relative_to((here / name).resolve())
            )
        ]
        prefix = "".join(f"{part}/" for part in here.relative_to(root).parts)
        yield from (on_disk(here / name, prefix + name) for name in names)


def _unzip(path: Path) -> Iterator[ImageFile]:
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: {error}.") from error
    for entry in archive.infolist():
        if not entry.is_dir():
            name = PurePosixPath(entry.filename.replace("\\", "/").lstrip("/")).as_posix()
            yield ImageFile(name, str(entry.CRC), entry.file_size, partial(archive.open, entry))


def _reason_to_skip(file: ImageFile) -> str:
    if any(part.startswith(".") or part in _SYSTEM_NAMES for part in file.name.lower().split("/")):
        return "hidden or system"
    suffix = os.path.splitext(file.name)[1].strip().lower()
    if suffix in IMAGE_SUFFIXES:
        return ""
    if not suffix[1:].isalpha():  # scanners name DICOM files IM0001 or 1.2.840.1
        with suppress(OSError, RuntimeError, zipfile.BadZipFile), file.open() as opened:
            if is_dicom(opened):
                return ""
    return f"of type {suffix}" if suffix[1:].isalpha() else "of no known type"


def _interpret(root: Path, places: set[Place]) -> dict[Place, tuple[str, str, int]]:
    """Each class folder's domain, class and split."""
    places = places - {()}
    # VLCS repeats train/ and crossval/ in a folder named full/.
    trains = {place[:-2] for place in places if len(place) > 1 and split_code(place[-2]) == TRAIN}
    places -= {place for place in places if place[-2:-1] == ("full",) and place[:-2] in trains}
    stripped = {place: _without_split(place) for place in sorted(places)}
    rests = [rest for rest, _ in stripped.values()]
    wrappers = 0  # an archive usually unpacks into one folder that holds everything
    while (
        rests
        and len({rest[: wrappers + 1] for rest in rests}) == 1
        and max(map(len, rests)) > wrappers + 2
    ):
        wrappers += 1
    parents = {rest[:length] for rest in rests for length in range(len(rest))}
    depths = Counter(len(rest) - wrappers for rest in rests if rest not in parents)
    depth = depths.most_common(1)[0][0] if depths else 1
    meanings = {}
    for place, (rest, split) in stripped.items():
        if rest in parents and len(rest) - wrappers < depth:
            continue
        if len(rest) - wrappers != depth or depth > 2:
            raise InputError(
                f"cannot tell the class of the images in {root.joinpath(*place)}. {_LAYOUTS}"
            )
        meanings[place] = (rest[-2] if depth == 2 else "", rest[-1], split)
    if meanings and all(split_code(label) is not None for _, label, _ in meanings.values()):
        raise InputError(f"{root} has split folders with no class folders inside them. {_LAYOUTS}")
    return meanings


def _without_split(place: Place) -> tuple[Place, int]:
    """The last folder is never a split: DomainNet has a class named train."""
    for position, name in enumerate(place[:-1]):
        if (code := split_code(name)) is not None:
            return place[:position] + place[position + 1 :], code
    return place, UNDECIDED

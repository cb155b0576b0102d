"""The image files in a folder or a zip file, and those that are passed over."""

import fnmatch
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NoReturn

from fl_sim.data.decoding.dicom_files import is_dicom
from fl_sim.data.decoding.images import IMAGE_SUFFIXES
from fl_sim.data.sources.listing import ImageFile, on_disk
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError

_SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "dicomdir", "@eadir", "$recycle.bin")
EXCLUDED = "excluded"

Skipped = dict[str, str]
"""Each file's name, with the reason."""


def images_under(root: Path, exclude: Sequence[str] = ()) -> tuple[list[ImageFile], Skipped]:
    """In path order."""
    images, skipped, is_excluded = [], {}, matcher(exclude)
    for file in sorted(_walk(root) if root.is_dir() else _unzip(root), key=lambda file: file.name):
        if reason := EXCLUDED if is_excluded(file.name) else _reason_to_skip(file):
            skipped[file.name] = reason
        else:
            images.append(file)
    return images, skipped


def files_at(locations: Sequence[tuple[str, str]], names: Sequence[str]) -> list[ImageFile]:
    """Find listed files again. One that has gone is returned too, and fails when it is opened."""
    archives = {path for path, member in locations if member}
    members = {file.location: file for path in archives for file in _unzip(Path(path))}
    return [
        replace(members[location], name=name)
        if location in members
        else on_disk(Path(*location), name)
        for location, name in zip(locations, names, strict=True)
    ]


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A pattern matches a file or a folder at any depth or, after a slash, only at the top."""

    def whole(pattern: str) -> str:
        inner = re.sub(
            r"^(\*+/)+", "", pattern.removeprefix(".") if pattern[:2] == "./" else pattern
        )
        return fnmatch.translate(f"{'*' * (inner[:1] != '/')}/{inner.strip('/')}/*")

    expression = re.compile("|".join(map(whole, patterns)))
    return lambda name: bool(patterns and expression.match(f"/{name}/"))


def idle_patterns(patterns: Sequence[str], excluded: Sequence[str]) -> list[Diagnostic]:
    """Warn of each pattern that left nothing out."""
    return [
        Diagnostic.warning(
            "idle-pattern",
            f"the pattern '{pattern}' in `exclude` matches no file. Letter case counts.",
        )
        for pattern in patterns
        if not any(map(matcher([pattern]), excluded))
    ]


def describe_skipped(skipped: Skipped) -> list[Diagnostic]:
    if not skipped:
        return []
    reasons = Counter(skipped.values())
    counts = ", ".join(f"{count} {reason}" for reason, count in sorted(reasons.items()))
    return [Diagnostic.note("skipped-files", f"skipped {len(skipped)} files: {counts}.")]


def without_image_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES or suffix.lower() == ".ima" else name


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
            opener = partial(archive.open, entry)
            yield ImageFile(name, str(entry.CRC), entry.file_size, opener, (str(path), name))


def _reason_to_skip(file: ImageFile) -> str:
    if any(part.startswith(".") or part in _SYSTEM_NAMES for part in file.name.lower().split("/")):
        return "hidden or system"
    suffix = os.path.splitext(file.name)[1].strip().lower()
    if suffix in IMAGE_SUFFIXES:
        return ""
    if file.size:  # scanners name DICOM files anyhow. A pipe has no size, and would never answer.
        with suppress(OSError, RuntimeError, zipfile.BadZipFile), file.open() as opened:
            if is_dicom(opened):
                return ""
    return f"of type {suffix}" if suffix[1:].isalpha() else "of no known type"

"""Finding the image files in a folder or a zip file, and noting those that are skipped."""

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
from fl_sim.data.decoding.nifti import is_nifti_name
from fl_sim.data.sources.listing import ImageFile, on_disk
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError

_SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "dicomdir", "@eadir", "$recycle.bin")
EXCLUDED = "excluded"
MASK_SUFFIXES = (".gif",)
"""The suffixes that only masks have."""

Skipped = dict[str, str]
"""The reason why each file was skipped, by its name."""


def images_under(
    root: Path, exclude: Sequence[str] = (), also: tuple[str, ...] = ()
) -> tuple[list[ImageFile], Skipped]:
    """List the images in a folder or a zip file in path order, and the files that are skipped.

    The files whose names end in any of `also` are listed too.
    """
    is_excluded = matcher(exclude)
    files = _walk(root) if root.is_dir() else _unzip(root)
    images, skipped = [], {}
    for file in sorted(files, key=lambda file: file.name):
        reason = EXCLUDED if is_excluded(file.name) else _reason_to_skip(file, also)
        if reason:
            skipped[file.name] = reason
        else:
            images.append(file)
    return images, skipped


def files_at(locations: Sequence[tuple[str, str]], names: Sequence[str]) -> list[ImageFile]:
    """Find files again from their names and locations. One that is gone fails when it is opened."""
    archives = {path for path, member in locations if member}
    members = {file.location: file for path in archives for file in _unzip(Path(path))}
    files = []
    for location, name in zip(locations, names, strict=True):
        if location in members:
            files.append(replace(members[location], name=name))
        else:
            files.append(on_disk(Path(*location), name))
    return files


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Make a function that says whether a path matches one of the patterns of `exclude`.

    A pattern matches a file or a folder at any depth, or only at the top if it starts with a slash.
    """
    expression = re.compile("|".join(map(_pattern_regex, patterns)))
    return lambda name: bool(patterns and expression.match(f"/{name}/"))


def _pattern_regex(pattern: str) -> str:
    if pattern.startswith("./"):
        pattern = pattern.removeprefix(".")
    pattern = re.sub(r"^(\*+/)+", "", pattern)
    parents = "" if pattern.startswith("/") else "*"
    return fnmatch.translate(f"{parents}/{pattern.strip('/')}/*")


def diagnose_unused_patterns(patterns: Sequence[str], excluded: Sequence[str]) -> list[Diagnostic]:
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
    if is_nifti_name(name):
        return name[: name.lower().rindex(".nii")]
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in (*IMAGE_SUFFIXES, *MASK_SUFFIXES, ".ima") else name


def is_picture_name(name: str) -> bool:
    """Say whether a file is named as a 2D image in another format than DICOM."""
    suffix = os.path.splitext(name)[1].strip().lower()
    return suffix in (*IMAGE_SUFFIXES, *MASK_SUFFIXES) and suffix not in (".dcm", ".dicom")


def _walk(root: Path) -> Iterator[ImageFile]:
    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"cannot read the folder {error.filename}: {error.strerror}.")

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if not _is_link_to_parent(here / name)]
        prefix = "".join(f"{part}/" for part in here.relative_to(root).parts)
        yield from (on_disk(here / name, prefix + name) for name in names)


def _is_link_to_parent(path: Path) -> bool:
    """Say whether a path links to a folder above it, which a walk would follow for ever."""
    return path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())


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


def _reason_to_skip(file: ImageFile, also: tuple[str, ...]) -> str:
    if any(part.startswith(".") or part in _SYSTEM_NAMES for part in file.name.lower().split("/")):
        return "hidden or system"
    suffix = os.path.splitext(file.name)[1].strip().lower()
    if suffix in IMAGE_SUFFIXES or is_nifti_name(file.name) or file.name.lower().endswith(also):
        return ""
    # Scanners give DICOM files any name. A pipe has no size, and reading it would block.
    if file.size:
        with suppress(OSError, RuntimeError, zipfile.BadZipFile), file.open() as opened:
            if is_dicom(opened):
                return ""
    return f"of type {suffix}" if suffix[1:].isalpha() else "of no known type"

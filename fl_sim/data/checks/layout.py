"""Checks for folders that would be misread. Sure mistakes are errors, and others are warnings."""

import glob
import os
import re
import shlex
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fl_sim.data.checks.names import (
    MASK_AFFIX,
    MASK_FOLDER,
    like_diagnoses,
    like_patients,
    means_images,
    split_meant,
)
from fl_sim.data.partitions.samples import TRAIN, UNDECIDED, split_code
from fl_sim.data.sources.columns import as_columns, flag_for
from fl_sim.data.sources.file_search import Skipped, without_image_suffix
from fl_sim.data.sources.listing import ImageFile
from fl_sim.io.tables import TABLE_SUFFIXES
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import UNUSED_PATIENTS, Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key

CLASSES_LIKE_PATIENTS = "classes-like-patients"
"""The code of a diagnostic for which a real site refuses its data."""

_BYTES_COMPARED = 2**24
_COPY = re.compile(r"(.+?)( - copy| copy| - kopie| - copie| \([0-9]\))+")
_LIST_NAME = re.compile(r"label|list|train|test|val|truth|annot|meta", re.IGNORECASE)

Folder = tuple[str, ...]
"""The names in a folder's path, from the data's root."""


class FolderInfo(NamedTuple):
    """What a folder's path says of the images in it."""

    domain: str
    label: str
    split: int
    level: int
    """The depth of the class's folder, from 1."""


def _exclude_value(patterns: Iterable[str], settings: Settings) -> str:
    """Write the value of `exclude` that adds these patterns. A comma would split a pattern."""
    safe = [pattern.replace(",", "?") for pattern in sorted(set(patterns))]
    return ",".join([*settings.exclude, *safe])


def _exclude_flag(patterns: Iterable[str], settings: Settings) -> str:
    return f"`--exclude {shlex.quote(_exclude_value(patterns, settings))}`"


def refuse_nested_copy(root: Path, images: list[ImageFile], settings: Settings) -> None:
    """Raise an InputError if a folder repeats the images beside it, as a bad archive's may."""
    files = {file.name: file for file in images}
    sizes = Counter[str]()
    copies: dict[str, list[tuple[ImageFile, ImageFile]]] = {}
    for file in images:
        parts = file.name.split("/")
        for depth in range(len(parts) - 2):
            folder = "/".join(parts[: depth + 1])
            sizes[folder] += 1
            original = files.get("/".join(parts[:depth] + parts[depth + 1 :]))
            if original and original.size == file.size:
                copies.setdefault(folder, []).append((file, original))
    for folder, pairs in copies.items():
        # A split that repeats another is reported with the duplicates.
        is_split = split_code(folder.rpartition("/")[2]) is not None
        is_mostly_copies = len(pairs) > 0.9 * sizes[folder]
        if is_mostly_copies and not is_split and _are_equal(*pairs[len(pairs) // 2]):
            flag = _exclude_flag(["/" + glob.escape(folder)], settings)
            raise InputError(
                f"{root / folder} is a second copy of {len(pairs):,} images beside it. "
                f"Leave it out with {flag}."
            )


def _are_equal(file: ImageFile, other: ImageFile) -> bool:
    """Compare two files' contents, since uncompressed images can all have one size."""
    with (
        suppress(OSError, RuntimeError, zipfile.BadZipFile),
        file.open() as first,
        other.open() as second,
    ):
        return first.read(_BYTES_COMPARED) == second.read(_BYTES_COMPARED)
    return False


def refuse_hidden_classes(
    root: Path, sizes: Counter[Folder], infos: Mapping[Folder, FolderInfo], settings: Settings
) -> None:
    """Raise an InputError if a stray folder inside each class would be taken for the class."""
    inner = [folder for folder in infos if folder[:-1] and folder[:-1] in sizes]
    outer = {folder[:-1] for folder in inner} - infos.keys()
    above = sum(sizes[folder] for folder in outer)
    if 2 * above > sum(sizes[folder] for folder in infos):
        flag = _exclude_flag((glob.escape(folder[-1]) for folder in inner), settings)
        raise InputError(
            f"{root} has {above:,} images in folders such as {'/'.join(inner[0][:-1])}/, and more "
            f"in folders inside those. Leave the inner ones out with {flag}, or count them to the "
            f"outer with {flag_for({'label': f'folder{len(inner[0]) - 1}'})}."
        )


def _may_hold_labels(path: str) -> bool:
    suffix = os.path.splitext(path)[1].lower()
    if path.count("/") >= 3 or suffix not in (*TABLE_SUFFIXES, ".xls", ".ods"):
        return False
    return suffix != ".txt" or bool(_LIST_NAME.search(os.path.basename(path)))


def diagnose_label_files(skipped: Skipped) -> list[Diagnostic]:
    """Warn of tables near the top of the folder, which may hold the real labels."""
    other_files = [name for name, reason in skipped.items() if reason.startswith("of type")]
    tables = list(filter(_may_hold_labels, other_files))
    if not tables:
        return []
    text = (
        f"the classes are taken from the folders' names, and {listing(tables, most=3)} is not "
        "read. If it holds the labels, give it as `data`. If not, name it in `exclude`."
    )
    return [Diagnostic.warning("unread-label-file", text)]


def refuse_wrong_classes(
    root: Path, infos: Mapping[Folder, FolderInfo], settings: Settings
) -> None:
    """Raise an InputError if folders of masks or of splits would be taken for classes."""
    labels = sorted({info.label for info in infos.values()})
    level = max((info.level for info in infos.values()), default=1)
    anyway = f"If those are the classes, give {flag_for({'label': f'folder{level}'})}."
    mask_folders = [name for name in labels if MASK_FOLDER.fullmatch(name)]
    if mask_folders and any(map(means_images, labels)):
        flag = _exclude_flag(map(glob.escape, mask_folders), settings)
        raise InputError(
            f"{root} would be read as the classes {listing(labels)}, but {mask_folders[0]}/ holds "
            f"masks. Leave it out with {flag} or, to train on masks, give `--task segmentation`."
            f"\n{anyway}"
        )
    unsplit = {folder: info for folder, info in infos.items() if info.split == UNDECIDED}
    splits = sorted(
        {info.label for info in unsplit.values() if split_meant(info.label) is not None}
    )
    if splits and len(unsplit) < len(infos):
        folders = ["/".join(folder) for folder, info in unsplit.items() if info.label in splits]
        patterns = ["/" + glob.escape(folder) for folder in folders]
        raise InputError(
            f"{root / folders[0]} is a split with no class folders inside it, so its images have "
            f"no labels. Leave it out with {_exclude_flag(patterns, settings)}."
        )
    if splits and 2 * len(splits) > len(labels):
        inside = {"label": f"folder{level - 1}", "split": f"folder{level}"}
        remedy = f"give {flag_for(inside)}" if level > 1 else "make them"
        raise InputError(
            f"{root} has split folders with no class folders inside them: {listing(splits)}. If "
            f"the labels are in a table, give that as `data`; if they are folders, {remedy}.\n"
            + anyway
        )


def diagnose_masks(
    paths: list[str], confirmed: Collection[str], settings: Settings
) -> list[Diagnostic]:
    """Warn of files that are named as other images' masks. `confirmed` folders are classes."""
    mask_stems: dict[str, list[str]] = {}  # by the pattern that would exclude them
    image_stems = set()
    for path in paths:
        *folders, stem = without_image_suffix(path).split("/")
        pattern = _mask_pattern([name for name in folders if name not in confirmed], stem)
        if pattern:
            mask_stems.setdefault(pattern, []).append(MASK_AFFIX.sub("", stem))
        else:
            image_stems.add(stem)
    paired = {
        pattern: len(stems)
        for pattern, stems in mask_stems.items()
        if 2 * sum(stem in image_stems for stem in stems) > len(stems)
    }
    if not paired:
        return []
    text = (
        f"{sum(paired.values()):,} of the {len(paths):,} files look like masks, and would be "
        f"classified as images. Leave them out with {_exclude_flag(paired, settings)} or, to train "
        "on masks, give `--task segmentation`."
    )
    return [Diagnostic.warning("masks", text, exclude=_exclude_value(paired, settings))]


def _mask_pattern(folders: list[str], stem: str) -> str | None:
    """Return a pattern for `exclude`, if a file or one of its folders is named as a mask."""
    for folder in reversed(folders):
        if MASK_FOLDER.fullmatch(folder):
            return glob.escape(folder)
    affix = MASK_AFFIX.search(stem)
    if not affix:
        return None
    is_suffix = bool(affix[1])
    return f"*{affix[0].rstrip('0123456789 _-')}*" if is_suffix else f"{affix[0]}*"


def diagnose_class_folders(
    infos: Mapping[Folder, FolderInfo], settings: Settings
) -> list[Diagnostic]:
    """Warn if the folders that were guessed to be classes or domains look like something else."""
    return _diagnose_levels(infos, settings) + _diagnose_odd_classes(infos, settings)


def _diagnose_levels(infos: Mapping[Folder, FolderInfo], settings: Settings) -> list[Diagnostic]:
    pairs = {(name_key(info.domain), name_key(info.label)) for info in infos.values()}
    domains = {domain for domain, _ in pairs}
    classes = Counter(label for _, label in pairs)  # with the number of domains that have each
    folder, first = min(infos.items())
    outer = f"folder{folder.index(first.domain) + 1}" if first.domain else ""
    inner = f"folder{first.level}"

    def warning(code: str, text: str, **roles: str) -> list[Diagnostic]:
        """End the text with the flag for these roles, beside any that were given."""
        roles = settings.columns | roles
        return [Diagnostic.warning(code, f"{text} {flag_for(roles)}.", columns=as_columns(roles))]

    has_domains = len(domains) > 1
    domains_are_splits = has_domains and None not in map(split_meant, domains)
    classes_are_patients = like_patients(classes)
    in_one_domain = sum(count == 1 for count in classes.values())
    are_scattered = 4 * in_one_domain > 3 * len(classes)
    is_inverted = like_diagnoses(domains) and not like_diagnoses(classes)
    if domains_are_splits and not classes_are_patients:
        text = (
            f"{listing(sorted(domains))} are taken for domains, and their images are split anew. "
            "To keep them as the splits, give"
        )
        return warning("splits-as-domains", text, label=inner, split=outer)
    domains_may_be_classes = are_scattered or classes_are_patients or is_inverted
    if has_domains and not domains_are_splits and domains_may_be_classes:
        text = (
            "the class folders look like patients. They were read as <domain>/<class>/. If they "
            f"are <class>/<patient>/, give {flag_for({'label': outer, 'group': inner})}; if not,"
        )
        return warning(CLASSES_LIKE_PATIENTS, text, label=inner, domain=outer)
    if classes_are_patients:
        text = (
            "the class folders look like patients. If the labels are in a table, give that as "
            "`data`. If they are the classes, give"
        )
        return warning(CLASSES_LIKE_PATIENTS, text, label=inner)
    if has_domains and "group" not in settings.columns and like_patients(domains):
        text = (
            "the folders above the classes look like patients, who can be in both train and test. "
            "To keep each in one split, give"
        )
        return warning(UNUSED_PATIENTS, text, label=inner, group=outer)
    return []


def _diagnose_odd_classes(
    infos: Mapping[Folder, FolderInfo], settings: Settings
) -> list[Diagnostic]:
    labels = {info.label for info in infos.values()}
    keys = set(map(name_key, labels))
    odd = sorted(label for label in labels if _is_split_or_copy(label, keys))
    if not odd:
        return []
    patterns = [glob.escape(name) for name in odd]
    text = (
        f"{listing(f'{name}/' for name in odd)} would be taken for a class. If that is wrong, "
        f"give {_exclude_flag(patterns, settings)}."
    )
    return [Diagnostic.warning("odd-class", text, exclude=_exclude_value(patterns, settings))]


def _is_split_or_copy(folder: str, classes: Collection[str]) -> bool:
    """Say whether a folder is named as a split other than train, or as in "benign - Copy"."""
    copied = _COPY.fullmatch(name_key(folder))
    return split_code(folder) not in (None, TRAIN) or bool(copied and copied[1] in classes)

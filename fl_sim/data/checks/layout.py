"""Folders that would be read as the wrong task. What is sure is refused, and the rest warned of."""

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
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key

CLASSES_LIKE_PATIENTS = "classes-like-patients"
"""The code of a diagnostic for which a real site refuses its data."""

_BYTES_COMPARED = 2**24
_COPY = re.compile(r"(.+?)( - copy| copy| - kopie| - copie| \([0-9]\))+")
_LIST_NAME = re.compile(r"label|list|train|test|val|truth|annot|meta", re.IGNORECASE)

Place = tuple[str, ...]


class Meaning(NamedTuple):
    """Of a folder that holds images."""

    domain: str
    label: str
    split: int
    level: int
    """Of the class's folder, from 1."""


def _exclude(patterns: Iterable[str], settings: Settings) -> str:
    safe = [pattern.replace(",", "?") for pattern in sorted(set(patterns))]
    return ",".join([*settings.exclude, *safe])


def _excluding(patterns: Iterable[str], settings: Settings) -> str:
    return f"`--exclude {shlex.quote(_exclude(patterns, settings))}`"


def refuse_nested_copy(root: Path, images: list[ImageFile], settings: Settings) -> None:
    files, held = {file.name: file for file in images}, Counter[str]()
    copies: dict[str, list[tuple[ImageFile, ImageFile]]] = {}
    for file in images:
        parts = file.name.split("/")
        for at in range(len(parts) - 2):
            held[folder := "/".join(parts[: at + 1])] += 1
            if (
                twin := files.get("/".join(parts[:at] + parts[at + 1 :]))
            ) and twin.size == file.size:
                copies.setdefault(folder, []).append((file, twin))
    for folder, pairs in copies.items():
        # A split that repeats another is named among the duplicates.
        is_split = split_code(folder.rpartition("/")[2]) is not None
        if len(pairs) > 0.9 * held[folder] and not is_split and _are_equal(*pairs[len(pairs) // 2]):
            raise InputError(
                f"{root / folder} is a second copy of {len(pairs):,} images beside it. "
                f"Leave it out with {_excluding(['/' + glob.escape(folder)], settings)}."
            )


def _are_equal(file: ImageFile, twin: ImageFile) -> bool:
    """Uncompressed images all have one size."""
    with (
        suppress(OSError, RuntimeError, zipfile.BadZipFile),
        file.open() as one,
        twin.open() as other,
    ):
        return one.read(_BYTES_COMPARED) == other.read(_BYTES_COMPARED)
    return False


def refuse_hidden_classes(
    root: Path, places: Counter[Place], meanings: Mapping[Place, Meaning], settings: Settings
) -> None:
    """A stray folder inside each class would be taken for the class."""
    inner = [place for place in meanings if place[:-1] and place[:-1] in places]
    above = sum(places[place] for place in {place[:-1] for place in inner} - meanings.keys())
    if 2 * above > sum(places[place] for place in meanings):
        flag = _excluding((glob.escape(place[-1]) for place in inner), settings)
        raise InputError(
            f"{root} has {above:,} images in folders such as {'/'.join(inner[0][:-1])}/, and more "
            f"in folders inside those. Leave the inner ones out with {flag}, or count them to the "
            f"outer with {flag_for({'label': f'folder{len(inner[0]) - 1}'})}."
        )


def label_files(skipped: Skipped) -> list[Diagnostic]:
    tables = [
        name
        for name, reason in skipped.items()
        if reason.startswith("of type")
        and name.count("/") < 3
        and (suffix := os.path.splitext(name)[1].lower()) in (*TABLE_SUFFIXES, ".xls", ".ods")
        and (suffix != ".txt" or _LIST_NAME.search(os.path.basename(name)))
    ]
    if not tables:
        return []
    text = (
        f"the classes are taken from the folders' names, and {listing(tables, most=3)} is not "
        "read. If it holds the labels, give it as `data`. If not, name it in `exclude`."
    )
    return [Diagnostic.warning("unread-label-file", text)]


def refuse_wrong_classes(root: Path, meanings: Mapping[Place, Meaning], settings: Settings) -> None:
    labels = sorted({one.label for one in meanings.values()})
    level = max((one.level for one in meanings.values()), default=1)
    anyway = f"If those are the classes, give {flag_for({'label': f'folder{level}'})}."
    masked = [name for name in labels if MASK_FOLDER.fullmatch(name)]
    if masked and any(map(means_images, labels)):
        raise InputError(
            f"{root} would be read as the classes {listing(labels)}, but {masked[0]}/ holds masks. "
            f"Leave it out with {_excluding(map(glob.escape, masked), settings)}.\n{anyway}"
        )
    unsplit = {place: one for place, one in meanings.items() if one.split == UNDECIDED}
    splits = sorted({one.label for one in unsplit.values() if split_meant(one.label) is not None})
    if splits and len(unsplit) < len(meanings):
        folders = ["/".join(place) for place, one in unsplit.items() if one.label in splits]
        patterns = ["/" + glob.escape(folder) for folder in folders]
        raise InputError(
            f"{root / folders[0]} is a split with no class folders inside it, so its images have "
            f"no labels. Leave it out with {_excluding(patterns, settings)}."
        )
    if splits and 2 * len(splits) > len(labels):
        inside = {"label": f"folder{level - 1}", "split": f"folder{level}"}
        remedy = f"give {flag_for(inside)}" if level > 1 else "make them"
        raise InputError(
            f"{root} has split folders with no class folders inside them: {listing(splits)}. If "
            f"the labels are in a table, give that as `data`; if they are folders, {remedy}.\n"
            + anyway
        )


def masks(names: list[str], confirmed: Collection[str], settings: Settings) -> list[Diagnostic]:
    """Files that are named as masks, and after another image. `confirmed` folders are classes."""
    marked: dict[str, list[str]] = {}
    plain = set()
    for name in names:
        *folders, stem = without_image_suffix(name).split("/")
        folders = [folder for folder in folders if folder not in confirmed]
        affix = MASK_AFFIX.search(stem)
        if folder := next(filter(MASK_FOLDER.fullmatch, reversed(folders)), None):
            marked.setdefault(glob.escape(folder), []).append(MASK_AFFIX.sub("", stem))
        elif affix:
            pattern = f"*{affix[0].rstrip('0123456789 _-')}*" if affix[1] else f"{affix[0]}*"
            marked.setdefault(pattern, []).append(MASK_AFFIX.sub("", stem))
        else:
            plain.add(stem)
    paired = {
        pattern: len(stems)
        for pattern, stems in marked.items()
        if 2 * sum(stem in plain for stem in stems) > len(stems)
    }
    if not paired:
        return []
    text = (
        f"{sum(paired.values()):,} of the {len(names):,} files look like masks, and would be "
        f"classified as images. Leave them out with {_excluding(paired, settings)}."
    )
    return [Diagnostic.warning("masks", text, exclude=_exclude(paired, settings))]


def about_classes(meanings: Mapping[Place, Meaning], settings: Settings) -> list[Diagnostic]:
    pairs = {(name_key(one.domain), name_key(one.label)) for one in meanings.values()}
    domains, spread = {domain for domain, _ in pairs}, Counter(label for _, label in pairs)
    place, first = min(meanings.items())
    above = f"folder{place.index(first.domain) + 1}" if first.domain else ""
    own = f"folder{first.level}"
    found = []

    def warn(code: str, text: str, **roles: str) -> None:
        """End the text with the flag for those roles, beside any that were given."""
        roles = settings.columns | roles
        message = f"{text} {flag_for(roles)}."
        found.append(Diagnostic.warning(code, message, columns=as_columns(roles)))

    alone = sum(count == 1 for count in spread.values())
    is_upside_down = like_diagnoses(domains) and not like_diagnoses(spread)
    are_splits = len(domains) > 1 and None not in map(split_meant, domains)
    are_scattered = 4 * alone > 3 * len(spread) or like_patients(spread) or is_upside_down
    if are_splits and not like_patients(spread):
        text = (
            f"{listing(sorted(domains))} are taken for domains, and their images are split anew. "
            "To keep them as the splits, give"
        )
        warn("splits-as-domains", text, label=own, split=above)
    elif len(domains) > 1 and not are_splits and are_scattered:
        text = (
            "the class folders look like patients. They were read as <domain>/<class>/. If they "
            f"are <class>/<patient>/, give {flag_for({'label': above, 'group': own})}; if not,"
        )
        warn(CLASSES_LIKE_PATIENTS, text, label=own, domain=above)
    elif like_patients(spread):
        text = (
            "the class folders look like patients. If the labels are in a table, give that as "
            "`data`. If they are the classes, give"
        )
        warn(CLASSES_LIKE_PATIENTS, text, label=own)
    elif len(domains) > 1 and "group" not in settings.columns and like_patients(domains):
        text = (
            "the folders above the classes look like patients, who can be in both train and test. "
            "To keep each on one side, give"
        )
        warn("unused-patients", text, label=own, group=above)
    if odd := sorted({one.label for one in meanings.values() if _is_no_class(one.label, spread)}):
        patterns = [glob.escape(name) for name in odd]
        text = (
            f"{listing(f'{name}/' for name in odd)} would be taken for a class. If that is wrong, "
            f"give {_excluding(patterns, settings)}."
        )
        found.append(Diagnostic.warning("odd-class", text, exclude=_exclude(patterns, settings)))
    return found


def _is_no_class(folder: str, classes: Collection[str]) -> bool:
    copied = _COPY.fullmatch(name_key(folder))
    return split_code(folder) not in (None, TRAIN) or bool(copied and copied[1] in classes)

"""Guesses at the roles of a table's columns. They appear only in messages, as flags to try."""

import itertools
import re
from collections.abc import Mapping

from fl_sim.data.checks.names import MASK_FOLDER, is_patient, is_patients_id
from fl_sim.data.partitions.samples import split_code
from fl_sim.data.sources.columns import flag_for
from fl_sim.data.sources.file_search import without_image_suffix
from fl_sim.data.sources.labels import is_binary_label
from fl_sim.io.tables import Sheet
from fl_sim.utils.names import path_parts, plain_integer

_COLUMN_NAMES = {
    "path": r"(image|img|file|isic)(path|name|id|index|filename)?|path|id(code)?|name",
    "label": r"(finding|class)?labels?|class|dx|diagnosis|target|findings?|category|tumou?r|grade",
    "client": r"client|cent(er|re)|site|hospital|institution|dataset",
}


def patient_columns(names: list[str]) -> list[str]:
    """List the columns that look like patients' ids, with any named "patient" first."""
    return sorted(filter(is_patients_id, names), key=lambda name: "patient" not in name.lower())


def _named_as(role: str, names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if re.fullmatch(_COLUMN_NAMES[role], re.sub(r"[\W_]", "", name).lower())
    ]


def is_image_name(cell: str) -> bool:
    return without_image_suffix(cell) != cell


def patients_folder(path: str) -> str | None:
    """Name the level of a path, such as folder2, whose folder is named as a patient."""
    levels = [number for number, name in enumerate(path_parts(path)[:-1], 1) if is_patient(name)]
    return f"folder{levels[0]}" if levels else None


def numbered_flag(rows: list[list[str]], given: Mapping[str, str]) -> str:
    """Guess the roles in a list with no header, from its first rows."""
    columns = dict(enumerate(itertools.zip_longest(*rows, fillvalue=""), 1))
    path = next((number for number, cells in columns.items() if is_image_name(cells[0])), 1)
    splits = [number for number, cells in columns.items() if None not in map(split_code, cells)]
    distinct = {
        number: len(set(cells))
        for number, cells in columns.items()
        if number not in (path, *splits)
    }

    def unlikeliness(number: int) -> tuple[bool, bool, int]:
        """Rank the columns: a label has few values, or one if sorted, and follows the path."""
        return 2 * distinct[number] > max(4, len(rows)), number < path, number

    roles = {"path": str(path), "label": str(min(distinct, key=unlikeliness, default=2))}
    return flag_for(roles | {role: name for role, name in given.items() if name.isdecimal()})


def flags_to_try(sheet: Sheet, given: Mapping[str, str], task: str) -> str:
    """Suggest the flags that would read a table whose columns are not named for their roles."""
    rows = sheet.top_rows()
    if any(map(is_image_name, sheet.header)):
        by_number = numbered_flag([sheet.header, *rows], given)
        return f"If it has no header, remove any rows above its images, and try {by_number}."
    cells = {
        name: [row[index] if index < len(row) else "" for row in rows]
        for index, name in enumerate(sheet.header)
        if name
    }
    guesses = _guess_roles(cells)
    with_images = [name for name, own in cells.items() if any(map(is_image_name, own))]
    masks = [name for name in cells if MASK_FOLDER.fullmatch(name) and name in with_images]
    if task == "segmentation" or masks:
        return _flags_for_masks(with_images, masks, guesses["group"])
    multi_label = task == "multi-label"
    binary = _longest_binary_run(cells)
    if len(binary) > 1 and (multi_label or not guesses["label"]):
        guesses["label"] = [f"{binary[0]}..{binary[-1]}"]
        multi_label |= _is_multi_label([cells[name] for name in binary])

    roles = {"path": "COLUMN", "label": "COLUMN"}
    roles |= {role: names[0] for role, names in guesses.items() if names}
    roles |= {role: name for role, name in given.items() if sheet.find(name) or "{" in name}
    multi_label |= any("|" in cell for cell in cells.get(roles["label"], ()))
    if roles["path"] == "COLUMN":
        roles["path"] = "folder/{COLUMN}_{COLUMN}.png"
    needed = {role: name for role, name in roles.items() if name.lower() != role}
    task_flag = " --task multi-label" if multi_label else ""
    return f"Try {flag_for(needed, task_flag)}."


def _flags_for_masks(with_images: list[str], masks: list[str], groups: list[str]) -> str:
    paths = [name for name in with_images if name not in masks]
    roles = {"path": [*paths, "COLUMN"][0], "mask": [*masks, *paths[1:], "COLUMN"][0]}
    roles |= {"group": groups[0]} if groups else {}
    needed = {role: name for role, name in roles.items() if name.lower() != role}
    flags = flag_for(needed, " --task segmentation") if needed else "`--task segmentation`"
    return f"To train on masks, try {flags}."


def _guess_roles(cells: dict[str, list[str]]) -> dict[str, list[str]]:
    """List the columns that could have each role, the likeliest first."""
    names = list(cells)
    guesses = {role: _named_as(role, names) for role in _COLUMN_NAMES}
    with_images = [name for name in names if any(map(is_image_name, cells[name]))]
    leading_id = [name for name in names[:1] if name.lower().endswith("id")]
    guesses["path"] = with_images + guesses["path"] + leading_id
    guesses["group"] = patient_columns(names)
    guesses["split"] = [
        name for name, values in cells.items() if values and None not in map(split_code, values)
    ]
    return guesses


def _longest_binary_run(cells: dict[str, list[str]]) -> list[str]:
    """Find the longest run of adjacent columns that hold 0/1 labels."""
    runs = itertools.groupby(cells, lambda name: all(map(is_binary_label, cells[name])))
    return max((list(run) for is_binary, run in runs if is_binary), key=len, default=[])


def _is_multi_label(columns: list[list[str]]) -> bool:
    """Say whether 0/1 columns have blank or uncertain cells, or several 1s in a row."""
    if any(cell in ("", "-1.0", "-1") for column in columns for cell in column):
        return True
    return any(list(map(plain_integer, row)).count("1") > 1 for row in zip(*columns, strict=True))

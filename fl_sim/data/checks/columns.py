"""Guesses at what a table's columns are, for messages alone."""

import itertools
import re
from collections.abc import Mapping

from fl_sim.data.checks.names import is_patient, is_patients_id
from fl_sim.data.partitions.samples import split_code
from fl_sim.data.sources.columns import flag_for
from fl_sim.data.sources.file_search import without_image_suffix
from fl_sim.data.sources.labels import is_mark
from fl_sim.io.tables import Sheet
from fl_sim.utils.names import path_parts, plain_integer

_NAMES = {
    "path": r"(image|img|file|isic)(path|name|id|index|filename)?|path|id(code)?|name",
    "label": r"(finding|class)?labels?|class|dx|diagnosis|target|findings?|category|tumou?r|grade",
    "client": r"client|cent(er|re)|site|hospital|institution|dataset",
}


def patient_columns(names: list[str]) -> list[str]:
    """Those that are named for the patient come first."""
    return sorted(filter(is_patients_id, names), key=lambda name: "patient" not in name.lower())


def _named_as(role: str, names: list[str]) -> list[str]:
    return [one for one in names if re.fullmatch(_NAMES[role], re.sub(r"[\W_]", "", one).lower())]


def is_image_name(cell: str) -> bool:
    return without_image_suffix(cell) != cell


def patients_folder(path: str) -> str | None:
    levels = [at for at, name in enumerate(path_parts(path)[:-1], 1) if is_patient(name)]
    return f"folder{levels[0]}" if levels else None


def numbered_flag(rows: list[list[str]], given: Mapping[str, str]) -> str:
    """Guess the roles in a list with no header, from its first rows."""
    columns = dict(enumerate(itertools.zip_longest(*rows, fillvalue=""), 1))
    path = next((at for at, cells in columns.items() if is_image_name(cells[0])), 1)
    splits = [at for at, cells in columns.items() if None not in map(split_code, cells)]
    distinct = {at: len(set(one)) for at, one in columns.items() if at not in (path, *splits)}

    def unlikeliness(at: int) -> tuple[bool, bool, int]:
        """A label has few values and follows the path. A sorted list may start with only one."""
        return 2 * distinct[at] > max(4, len(rows)), at < path, at

    roles = {"path": str(path), "label": str(min(distinct, key=unlikeliness, default=2))}
    return flag_for(roles | {role: name for role, name in given.items() if name.isdecimal()})


def flags_to_try(sheet: Sheet, given: Mapping[str, str], task: str) -> str:
    multi_label = task == "multi-label"
    if any(map(is_image_name, sheet.header)):
        by_number = numbered_flag([sheet.header, *sheet.top_rows()], given)
        return f"If it has no header, remove any rows above its images, and try {by_number}."
    rows = sheet.top_rows()
    cells = {
        name: [row[at] if at < len(row) else "" for row in rows]
        for at, name in enumerate(sheet.header)
        if name
    }
    names = list(cells)
    guesses = {role: _named_as(role, names) for role in _NAMES} | {"group": patient_columns(names)}
    guesses["path"][:0] = [name for name in names if any(map(is_image_name, cells[name]))]
    guesses["path"] += [name for name in names[:1] if name.lower().endswith("id")]
    guesses["split"] = [n for n in names if rows and None not in map(split_code, cells[n])]
    runs = itertools.groupby(names, lambda name: all(map(is_mark, cells[name])))
    marks = max((list(run) for is_marks, run in runs if is_marks), key=len, default=[])
    if len(marks) > 1 and (multi_label or not guesses["label"]):
        guesses["label"] = [f"{marks[0]}..{marks[-1]}"]
        multi_label |= any(cell in ("", "-1.0", "-1") for name in marks for cell in cells[name])
        rows_of_marks = zip(*(map(plain_integer, cells[name]) for name in marks), strict=True)
        multi_label |= any(row.count("1") > 1 for row in rows_of_marks)
    roles = {"path": "COLUMN", "label": "COLUMN"}
    roles |= {role: found[0] for role, found in guesses.items() if found}
    roles |= {role: name for role, name in given.items() if sheet.find(name) or "{" in name}
    multi_label |= any("|" in cell for cell in cells.get(roles["label"], ()))
    if roles["path"] == "COLUMN":
        roles["path"] = "folder/{COLUMN}_{COLUMN}.png"
    needed = {role: name for role, name in roles.items() if name.lower() != role}
    return f"Try {flag_for(needed, ' --task multi-label' * multi_label)}."

"""From a manifest's cells to each image's class, or to its findings."""

import re
from collections import Counter

import numpy as np

from fl_sim.basics.errors import listing
from fl_sim.basics.names import name_key
from fl_sim.basics.tables import Table
from fl_sim.data.listing import Labels

_PRESENT, _ABSENT, _UNCERTAIN, _BLANK = range(4)
_MARKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), _PRESENT),
    **dict.fromkeys(("0", "false", "no", "n"), _ABSENT),
    "-1": _UNCERTAIN,
    "": _BLANK,
}
_NO_FINDING = ("no finding", "no findings", "none")
_NO_VALUE = ("na", "n/a", "nan", "null", "?", "-", "<na>")
_MULTI_LABEL = "For several findings in an image, give `--task multi-label`."


def whole(cell: str) -> str:
    """A spreadsheet may write 1 as 1.0, 1,00 or 1.0E+00. Three zeros could be a thousand."""
    return re.sub(r"^(-?[0-9]+)[.,](00?|0+[Ee]\+00)$", r"\1", cell)


def is_mark(cell: str) -> bool:
    return whole(cell).casefold() in _MARKS


def read_labels(table: Table, names: list[str], multi_label: bool) -> tuple[Labels, list[str]]:
    """From the columns `names`; and notes."""
    if len(names) > 1:
        return (_findings if multi_label else _one_hot)(table, names)
    return (_joined if multi_label else _classes)(table, names[0])


def _classes(table: Table, name: str) -> tuple[Labels, list[str]]:
    spelt = {cell: whole(cell) for cell in set(table.cells(name))}
    if {"", "-1", "1"} <= set(spelt.values()) <= {"", "-1", "0", "1"}:  # CheXpert's marks
        marks, notes = _marks(table, [name])
        return [str(int(mark == _PRESENT)) for mark in marks[:, 0]], notes
    labels = [spelt[cell] for cell in table.filled(name)]
    known = dict.fromkeys(labels)
    for separator in "|;,":
        for label in known:
            parts = _cut(label, separator)
            if len(parts) > 1 and (separator == "|" or all(part in known for part in parts)):
                problem = f"the label '{label}' joins several, and is no class. {_MULTI_LABEL}"
                raise table.error(labels.index(label), problem)
    return labels, _about_missing(Counter(labels))


def _about_missing(counts: Counter[str]) -> list[str]:
    return [
        f"'{label}' is taken for a class, with {count:,} images. If it means that they have no "
        "label, remove their rows."
        for label, count in counts.items()
        if name_key(label) in _NO_VALUE
    ]


def _cut(cell: str, separator: str) -> list[str]:
    """Also a list as Python prints it."""
    inner = cell[1:-1] if cell[:1] + cell[-1:] == "[]" else cell
    return [part for one in inner.split(separator) if (part := one.strip().strip("'\""))]


def _joined(table: Table, name: str) -> tuple[Labels, list[str]]:
    cells = [whole(cell) for cell in table.cells(name)]
    known = set(cells)
    if all(map(is_mark, known)):
        raise table.error(
            0,
            f"the column '{name}' marks one finding. Name several, as in label=A,B or label=A..Z, "
            "or leave out `task`.",
        )
    spaced = {part for cell in known if " " in cell for part in cell.split()}
    separator = next((one for one in "|;," if any(one in cell for cell in known)), None)
    separator = separator or (" " if 2 * len(spaced & known) > len(spaced) else "|")
    parts = {
        cell: tuple(one for one in _cut(cell, separator) if name_key(one) not in _NO_FINDING)
        for cell in known
    }
    findings = [() if name_key(cell) in _NO_FINDING else parts[cell] for cell in cells]
    notes = _about_missing(Counter(one for own in findings for one in own))
    if blank := cells.count(""):
        notes.append(f"took {blank:,} blank cells to mean no finding.")
    if max(map(len, findings)) < 2:
        notes.append(f"no image has two findings in '{name}'. Join them with |, ; or a comma.")
    return findings, notes


def _marks(table: Table, names: list[str]) -> tuple[np.ndarray, list[str]]:
    marks = np.empty((len(table.lines), len(names)), np.uint8)
    for at, name in enumerate(names):
        cells = table.cells(name)
        meanings = {cell: _MARKS.get(whole(cell).casefold()) for cell in dict.fromkeys(cells)}
        for cell in (cell for cell, meaning in meanings.items() if meaning is None):
            problem = f"the column '{name}' has '{cell}', which is not 1, 0, -1 or blank."
            raise table.error(cells.index(cell), problem)
        marks[:, at] = np.array([meanings[cell] for cell in cells])
    blank, uncertain = (int((marks == kind).sum()) for kind in (_BLANK, _UNCERTAIN))
    notes = [f"took {blank:,} blank cells to mean that the finding is absent."] * bool(blank)
    if uncertain:
        notes.append(
            f"{uncertain:,} uncertain cells (-1) count as absent, in training and testing."
        )
    if len(names) > 1 and (unused := np.flatnonzero(~(marks == _PRESENT).any(axis=0)).tolist()):
        notes.append(f"ignored {listing(names[at] for at in unused)}, which no image has.")
    return marks, notes


def _findings(table: Table, names: list[str]) -> tuple[Labels, list[str]]:
    marks, notes = _marks(table, names)
    return [tuple(names[at] for at in np.flatnonzero(row)) for row in marks == _PRESENT], notes


def _one_hot(table: Table, names: list[str]) -> tuple[Labels, list[str]]:
    marks, notes = _marks(table, names)
    present = marks == _PRESENT
    for row in np.flatnonzero((present.sum(axis=1) != 1) | (marks == _UNCERTAIN).any(axis=1))[:1]:
        marked = listing(
            names[at] for at in np.flatnonzero(present[row] | (marks[row] == _UNCERTAIN))
        )
        problem = f"one-hot columns need a single 1, and this marks {marked or 'none'}."
        raise table.error(row, f"{problem} {_MULTI_LABEL}")
    return [names[at] for at in present.argmax(axis=1)], notes

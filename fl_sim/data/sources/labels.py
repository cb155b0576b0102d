"""From a manifest's cells to each image's class, or to its findings."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from fl_sim.data.sources.listing import Labels
from fl_sim.io.tables import Table
from fl_sim.io.workbooks import WORKBOOK_SUFFIXES
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing
from fl_sim.utils.names import name_key, plain_integer

_PRESENT, _ABSENT, _UNCERTAIN, _BLANK = range(4)
_MARKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), _PRESENT),
    **dict.fromkeys(("0", "false", "no", "n"), _ABSENT),
    "-1": _UNCERTAIN,
    "": _BLANK,
}
_NO_FINDING = ("no finding", "no findings", "none")
_NO_VALUE = ("na", "n/a", "nan", "null", "?", "-", "<na>")
_LOOSE = "+&/ "  # these join only names that also stand alone
_WIDE_SEPARATORS = str.maketrans("\uff0c\u3001\u060c\uff1b\u061b\uff5c", ",,,;;|")
"""Those of Chinese, Japanese and Arabic text."""
_MULTI_LABEL = "For several findings in an image, give `--task multi-label`."


def is_mark(cell: str) -> bool:
    return plain_integer(cell).casefold() in _MARKS


def read_one_label(table: Table) -> tuple[Labels, list[Diagnostic]]:
    """Read each image's class, from one column of names or from one-hot columns."""
    names = list(table.columns)
    return _one_hot(table, names) if len(names) > 1 else _classes(table, names[0])


def read_label_sets(table: Table) -> tuple[Labels, list[Diagnostic]]:
    """Read each image's labels, from one column of joined names or from 0/1 columns."""
    names = list(table.columns)
    return _findings(table, names) if len(names) > 1 else _joined(table, names[0])


def _classes(table: Table, name: str) -> tuple[Labels, list[Diagnostic]]:
    spelt = {cell: plain_integer(cell) for cell in set(table.cells(name))}
    if {"", "-1", "1"} <= set(spelt.values()) <= {"", "-1", "0", "1"}:  # CheXpert's marks
        marks, notes = _marks(table, [name])
        return [str(int(mark == _PRESENT)) for mark in marks[:, 0]], notes
    labels = [spelt[cell] for cell in table.required_cells(name)]
    known, notes = dict.fromkeys(labels), _about_missing(Counter(labels))
    for label in known:
        is_list = re.fullmatch(r"\[(['\"].*,.*['\"])?\]", label)
        if is_list or len(_cut(label, "|")) > 1 or any(_joins(label, s, known) for s in ";,"):
            problem = f"the label '{label}' joins several, and is no class. {_MULTI_LABEL}"
            raise table.error(labels.index(label), problem)
    for label in known:
        if any(_joins(label, s, known) for s in _LOOSE) or (known.keys() & _cut(label, ";")) - {
            label
        }:
            text = f"the label '{label}' may join several, but is one class. {_MULTI_LABEL}"
            notes.append(Diagnostic.warning("joined-labels", text, task="multi-label"))
            break
    if known.keys() == {"-1", "0", "1"}:
        text = "-1 is a class of its own. If it marks uncertain images, replace or remove it."
        notes.append(Diagnostic.warning("uncertain-class", text))
    return labels, notes


def _joins(label: str, separator: str, known: Collection[str]) -> bool:
    parts = _cut(label, separator)
    return len(parts) > 1 and all(part in known for part in parts)


def _about_missing(counts: Counter[str]) -> list[Diagnostic]:
    return [
        Diagnostic.warning(
            "missing-label-class",
            f"'{label}' is taken for a class, with {count:,} images. If it means that they have no "
            "label, remove their rows.",
        )
        for label, count in counts.items()
        if name_key(label) in _NO_VALUE
    ]


def _cut(cell: str, separator: str) -> list[str]:
    """Also a list as Python prints it."""
    inner = cell[1:-1] if cell[:1] + cell[-1:] == "[]" else cell
    return [part for one in inner.split(separator) if (part := one.strip().strip("'\""))]


def _joined(table: Table, name: str) -> tuple[Labels, list[Diagnostic]]:
    cells = [plain_integer(cell).translate(_WIDE_SEPARATORS) for cell in table.cells(name)]
    known = set(cells)
    if all(map(is_mark, known)):
        raise table.error(
            0,
            f"the column '{name}' marks one finding. Name several, as in label=A,B or label=A..Z, "
            "or leave out `task`.",
        )
    parts = _parts_of(known)
    findings = [parts[cell] for cell in cells]
    notes = _about_missing(Counter(one for own in findings for one in own))
    is_odd = any(name_key(cell) in _NO_FINDING for cell in known)
    notes += _about_blanks(table, cells.count(""), is_odd)
    return findings, notes


def _parts_of(cells: set[str]) -> dict[str, tuple[str, ...]]:
    """Where bars or semicolons join, a comma may be part of a name."""
    sure = "|;" if any("|" in cell or ";" in cell for cell in cells) else ","
    parts = {cell: _cut(cell.replace(sure[-1], sure[0]), sure[0]) for cell in cells}
    names = {part for own in parts.values() for part in own if name_key(part) not in _NO_FINDING}
    spaced = {word for name in names if " " in name for word in name.split()}
    by_spaces = all(map(str.isdecimal, spaced)) or (
        names >= cells - {""} - {cell for cell in cells if name_key(cell) in _NO_FINDING}
        and 2 * len(spaced & names) > len(spaced)
    )

    def further(name: str) -> list[str]:
        separators = [*f",{_LOOSE}", *re.findall(r"[^\w\s.'-]", name)]
        separator = next((one for one in separators if _joins(name, one, names)), None)
        return _cut(name, separator) if separator else name.split() if by_spaces else [name]

    return {
        cell: tuple(one for part in own if part in names for one in further(part))
        for cell, own in parts.items()
    }


def _about_blanks(table: Table, count: int, is_odd: bool = False) -> list[Diagnostic]:
    if not count:
        return []
    if is_odd or table.path.suffix.lower() in WORKBOOK_SUFFIXES:
        text = (
            f"{count:,} blank cells count as no finding. That is wrong if they are unlabelled, or "
            "are formulas that were never worked out."
        )
        return [Diagnostic.warning("blank-labels", text)]
    return [Diagnostic.note("blank-labels", f"took {count:,} blank cells to mean no finding.")]


def _marks(table: Table, names: list[str]) -> tuple[np.ndarray, list[Diagnostic]]:
    marks = np.empty((len(table.lines), len(names)), np.uint8)
    for at, name in enumerate(names):
        cells = table.cells(name)
        meanings = {
            cell: _MARKS.get(plain_integer(cell).casefold()) for cell in dict.fromkeys(cells)
        }
        for cell in (cell for cell, meaning in meanings.items() if meaning is None):
            problem = f"the column '{name}' has '{cell}', which is not 1, 0, -1 or blank."
            raise table.error(cells.index(cell), problem)
        marks[:, at] = np.array([meanings[cell] for cell in cells])
    blank, uncertain = (int((marks == kind).sum()) for kind in (_BLANK, _UNCERTAIN))
    notes = _about_blanks(table, blank)
    if uncertain:
        text = f"{uncertain:,} uncertain cells (-1) count as absent, in training and testing."
        notes.append(Diagnostic.warning("uncertain-labels", text))
    if len(names) > 1 and (unused := np.flatnonzero(~(marks == _PRESENT).any(axis=0)).tolist()):
        text = f"ignored {listing(names[at] for at in unused)}, which no image has."
        notes.append(Diagnostic.note("unused-labels", text))
    return marks, notes


def _findings(table: Table, names: list[str]) -> tuple[Labels, list[Diagnostic]]:
    marks, notes = _marks(table, names)
    return [tuple(names[at] for at in np.flatnonzero(row)) for row in marks == _PRESENT], notes


def _one_hot(table: Table, names: list[str]) -> tuple[Labels, list[Diagnostic]]:
    marks, notes = _marks(table, names)
    present = marks == _PRESENT
    for row in np.flatnonzero((present.sum(axis=1) != 1) | (marks == _UNCERTAIN).any(axis=1))[:1]:
        marked = listing(
            names[at] for at in np.flatnonzero(present[row] | (marks[row] == _UNCERTAIN))
        )
        problem = f"one-hot columns need a single 1, and this marks {marked or 'none'}."
        raise table.error(row, f"{problem} {_MULTI_LABEL}")
    return [names[at] for at in present.argmax(axis=1)], notes

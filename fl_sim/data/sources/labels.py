"""Reading each image's class, or its several labels, from a manifest's cells."""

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
_BINARY_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), _PRESENT),
    **dict.fromkeys(("0", "false", "no", "n"), _ABSENT),
    "-1": _UNCERTAIN,
    "": _BLANK,
}
_NO_FINDING = ("no finding", "no findings", "none")
_NO_VALUE = ("na", "n/a", "nan", "null", "?", "-", "<na>")
_WEAK_SEPARATORS = "+&/ "  # these separate only names that are labels by themselves too
_WIDE_SEPARATORS = str.maketrans("\uff0c\u3001\u060c\uff1b\u061b\uff5c", ",,,;;|")
"""A translation of the separators in Chinese, Japanese and Arabic text to ASCII."""
_MULTI_LABEL_HINT = "For several labels in an image, give `--task multi-label`."


def is_binary_label(cell: str) -> bool:
    """Say whether a cell could be a 0/1 label, such as 1, no, -1 or a blank."""
    return plain_integer(cell).casefold() in _BINARY_VALUES


def read_one_label(table: Table) -> tuple[Labels, list[Diagnostic]]:
    """Read each image's class, from one column of names or from one-hot columns."""
    names = list(table.columns)
    return _read_one_hot(table, names) if len(names) > 1 else _read_classes(table, names[0])


def read_label_sets(table: Table) -> tuple[Labels, list[Diagnostic]]:
    """Read each image's labels, from one column of joined names or from 0/1 columns."""
    names = list(table.columns)
    return _read_multi_hot(table, names) if len(names) > 1 else _read_joined(table, names[0])


# One column of names


def _read_classes(table: Table, column: str) -> tuple[Labels, list[Diagnostic]]:
    spelling = {cell: plain_integer(cell) for cell in set(table.cells(column))}
    values = set(spelling.values())
    if {"", "-1", "1"} <= values <= {"", "-1", "0", "1"}:  # a column of CheXpert's
        states, diagnostics = _read_binary(table, [column])
        return ["1" if state == _PRESENT else "0" for state in states[:, 0]], diagnostics
    labels = [spelling[cell] for cell in table.required_cells(column)]
    classes = Counter(labels)
    for label in classes:
        if _surely_joins(label, classes):
            problem = f"the label '{label}' joins several, and is not a class."
            raise table.error(labels.index(label), f"{problem} {_MULTI_LABEL_HINT}")
    diagnostics = _diagnose_missing_values(classes)
    doubtful = next((label for label in classes if _may_join(label, classes)), None)
    if doubtful is not None:
        text = f"the label '{doubtful}' may join several, but is one class. {_MULTI_LABEL_HINT}"
        diagnostics.append(Diagnostic.warning("joined-labels", text, task="multi-label"))
    if classes.keys() == {"-1", "0", "1"}:
        text = "-1 is a class of its own. If it means uncertain, replace or remove it."
        diagnostics.append(Diagnostic.warning("uncertain-class", text))
    return labels, diagnostics


def _surely_joins(label: str, classes: Collection[str]) -> bool:
    is_python_list = re.fullmatch(r"\[(['\"].*,.*['\"])?\]", label)
    if is_python_list or len(_split(label, "|")) > 1:
        return True
    return any(_joins(label, separator, classes) for separator in ";,")


def _may_join(label: str, classes: Collection[str]) -> bool:
    if any(_joins(label, separator, classes) for separator in _WEAK_SEPARATORS):
        return True
    return any(part in classes and part != label for part in _split(label, ";"))


def _joins(label: str, separator: str, known: Collection[str]) -> bool:
    """Say whether a separator splits a label into several names, all of them known."""
    parts = _split(label, separator)
    return len(parts) > 1 and all(part in known for part in parts)


def _split(cell: str, separator: str) -> list[str]:
    """Split a cell into names, without the brackets and quotes of a list that Python printed."""
    if cell.startswith("[") and cell.endswith("]"):
        cell = cell[1:-1]
    parts = [part.strip().strip("'\"") for part in cell.split(separator)]
    return [part for part in parts if part]


def _read_joined(table: Table, column: str) -> tuple[Labels, list[Diagnostic]]:
    cells = [plain_integer(cell).translate(_WIDE_SEPARATORS) for cell in table.cells(column)]
    distinct = set(cells)
    if all(map(is_binary_label, distinct)):
        raise table.error(
            0,
            f"the column '{column}' holds one 0/1 label. Name several, as in label=A,B or "
            "label=A..Z, or leave out `task`.",
        )
    labels_by_cell = _split_cells(distinct)
    labels = [labels_by_cell[cell] for cell in cells]
    diagnostics = _diagnose_missing_values(Counter(name for names in labels for name in names))
    # If a table spells out "no finding", its blank cells probably mean something else.
    is_suspect = any(map(_means_no_label, distinct))
    return labels, diagnostics + _diagnose_blanks(table, cells.count(""), is_suspect)


def _means_no_label(name: str) -> bool:
    return name_key(name) in _NO_FINDING


def _split_cells(cells: set[str]) -> dict[str, tuple[str, ...]]:
    """Split each cell into its labels, at the separators that the whole column suggests."""
    if any("|" in cell or ";" in cell for cell in cells):  # a comma may then be part of a name
        parts = {cell: _split(cell.replace(";", "|"), "|") for cell in cells}
    else:
        parts = {cell: _split(cell, ",") for cell in cells}
    names = {name for found in parts.values() for name in found if not _means_no_label(name)}
    by_spaces = _spaces_separate(cells, names)

    def split_further(name: str) -> list[str]:
        punctuation = re.findall(r"[^\w\s.'-]", name)
        for separator in [",", *_WEAK_SEPARATORS, *punctuation]:
            if _joins(name, separator, names):
                return _split(name, separator)
        return name.split() if by_spaces else [name]

    return {
        cell: tuple(label for name in found if name in names for label in split_further(name))
        for cell, found in parts.items()
    }


def _spaces_separate(cells: set[str], names: set[str]) -> bool:
    """Guess whether spaces separate labels, or are parts of their names."""
    words = {word for name in names if " " in name for word in name.split()}
    if all(map(str.isdecimal, words)):
        return True
    has_no_separator = all(cell in names for cell in cells if cell and not _means_no_label(cell))
    return has_no_separator and 2 * len(words & names) > len(words)


# Columns of 0/1 labels


def _read_binary(table: Table, columns: list[str]) -> tuple[np.ndarray, list[Diagnostic]]:
    """Read each cell as present, absent, uncertain or blank, shaped (rows, columns)."""
    states = np.empty((len(table.lines), len(columns)), np.uint8)
    for index, column in enumerate(columns):
        cells = table.cells(column)
        state_of = {}
        for cell in dict.fromkeys(cells):
            if not is_binary_label(cell):
                problem = f"the column '{column}' has '{cell}', which is not 1, 0, -1 or blank."
                raise table.error(cells.index(cell), problem)
            state_of[cell] = _BINARY_VALUES[plain_integer(cell).casefold()]
        states[:, index] = np.array([state_of[cell] for cell in cells])
    diagnostics = _diagnose_blanks(table, int((states == _BLANK).sum()))
    uncertain = int((states == _UNCERTAIN).sum())
    if uncertain:
        text = f"{uncertain:,} uncertain cells (-1) count as absent, in training and testing."
        diagnostics.append(Diagnostic.warning("uncertain-labels", text))
    unused = _flagged(columns, ~(states == _PRESENT).any(axis=0))
    if len(columns) > 1 and unused:
        text = f"ignored {listing(unused)}, which no image has."
        diagnostics.append(Diagnostic.note("unused-labels", text))
    return states, diagnostics


def _flagged(columns: list[str], flags: np.ndarray) -> tuple[str, ...]:
    return tuple(columns[index] for index in np.flatnonzero(flags))


def _read_multi_hot(table: Table, columns: list[str]) -> tuple[Labels, list[Diagnostic]]:
    states, diagnostics = _read_binary(table, columns)
    return [_flagged(columns, row) for row in states == _PRESENT], diagnostics


def _read_one_hot(table: Table, columns: list[str]) -> tuple[Labels, list[Diagnostic]]:
    states, diagnostics = _read_binary(table, columns)
    present, uncertain = states == _PRESENT, states == _UNCERTAIN
    invalid = np.flatnonzero((present.sum(axis=1) != 1) | uncertain.any(axis=1))
    if len(invalid):
        row = invalid[0]
        found = listing(_flagged(columns, present[row] | uncertain[row])) or "none"
        problem = f"one-hot columns need a single 1, and this row has {found}."
        raise table.error(row, f"{problem} {_MULTI_LABEL_HINT}")
    return [columns[index] for index in present.argmax(axis=1)], diagnostics


# Diagnostics


def _diagnose_missing_values(counts: Counter[str]) -> list[Diagnostic]:
    """Warn of each class whose name, such as "n/a", probably means that there is no label."""
    return [
        Diagnostic.warning(
            "missing-label-class",
            f"'{label}' is taken for a class, with {count:,} images. If it means that they have no "
            "label, remove their rows.",
        )
        for label, count in counts.items()
        if name_key(label) in _NO_VALUE
    ]


def _diagnose_blanks(table: Table, count: int, is_suspect: bool = False) -> list[Diagnostic]:
    if not count:
        return []
    if is_suspect or table.path.suffix.lower() in WORKBOOK_SUFFIXES:
        text = (
            f"{count:,} blank cells count as absent labels. That is wrong if they are unlabelled, "
            "or are formulas that were never calculated."
        )
        return [Diagnostic.warning("blank-labels", text)]
    return [Diagnostic.note("blank-labels", f"took {count:,} blank cells to mean absent labels.")]

"""The cells of an .xlsx workbook, as text."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fl_sim.utils import limits
from fl_sim.utils.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_MERGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")

Rows = Iterator[tuple[int, list[str]]]
"""Each with its line's number."""


def worksheets(path: Path) -> dict[str, Callable[[], Rows]]:
    """The visible ones, by name."""
    import openpyxl

    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(one.file_size for one in archive.infolist() if "/media/" not in one.filename)
        if size > limits.TEXT_FILE_BYTES:
            raise InputError(
                f"{path} decompresses to {size >> 20:,} MiB, "
                f"over the limit of {limits.TEXT_FILE_BYTES >> 20} MiB."
            )
        book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not visible:
        raise InputError(f"{path} has no visible sheet of cells.")
    return {sheet.title: partial(_rows, path, sheet) for sheet in visible}


def _rows(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some programs declare too few rows, and the rest would be lost
    rows, line, cells = sheet.iter_rows(values_only=True), 0, 0
    merges = _merges(path, sheet)
    merged: dict[int, tuple[int, str]] = {}  # by column: the last line of a merge, and its value
    while True:
        with _reading(path):
            if (row := next(rows, None)) is None:
                return
        if (cells := cells + len(row)) > limits.TABLE_CELLS:
            raise InputError(f"{path} has more cells than the limit of {limits.TABLE_CELLS:,}.")
        line, texts = line + 1, [_text(value) for value in row]
        for column, last in merges.get(line, ()):
            merged[column] = last, texts[column] if column < len(texts) else ""
        merged = {column: one for column, one in merged.items() if line <= one[0]}
        if any(texts):  # a row that has nothing of its own is only a taller first one
            texts += [""] * (max(merged, default=-1) + 1 - len(texts))
            for column, (_, value) in merged.items():
                texts[column] = value
        yield line, texts


def _merges(path: Path, sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """List, by its first line, each merged range's first column and last line.

    In the mode that streams a sheet, openpyxl does not read them.
    """
    from openpyxl.utils import range_boundaries

    merges: dict[int, list[tuple[int, int]]] = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for reference in _MERGE.findall(archive.read(sheet._worksheet_path)):  # noqa: SLF001
            column, first, _, last = range_boundaries(reference.decode())
            merges.setdefault(first, []).append((column - 1, last))
    return merges


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            yield
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises all kinds
        raise InputError(
            f"{path} is not a readable workbook: {error}. Save it again, with no password."
        ) from error

"""The cells of an .xlsx workbook, as text."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fl_sim.basics import limits
from fl_sim.basics.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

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
    while True:
        with _reading(path):
            if (row := next(rows, None)) is None:
                return
        if (cells := cells + len(row)) > limits.TABLE_CELLS:
            raise InputError(f"{path} has more cells than the limit of {limits.TABLE_CELLS:,}.")
        yield (line := line + 1), [_text(value) for value in row]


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

"""Read tables from CSV files and workbooks, which may have titles above them and blank rows."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fl_sim.io.text import read_text
from fl_sim.io.workbooks import WORKBOOK_SUFFIXES, Rows, worksheets
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)

_SEPARATORS = ",;\t|"
_TOP_ROWS = 50
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
# These are a spreadsheet's error values, and long ids that it has rounded, such as 1.2E+15.
_LOST_VALUE = re.compile(
    r"#(N/A|NV|REF!|VALUE!|NAME\?|NUM!|NULL!|DIV/0!|#+)|[0-9]([.,][0-9]+)?[Ee]\+[1-9][0-9]"
)


@dataclass(frozen=True)
class Table:
    """A table holds the columns that were read from a file, by name."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    """Each row's line number in the file, for messages."""

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")

    def cells(self, column: str) -> list[str]:
        """Return a column, refusing a corrupt value that would become one more class or client."""
        values = self.columns[column]
        for value in dict.fromkeys(values):
            if _CONTROL_CHARACTER.search(value):
                problem = f"the {column} {value!r} holds a control character."
            elif _LOST_VALUE.fullmatch(value):
                problem = f"the {column} is '{value}': a spreadsheet has lost its true value."
            else:
                continue
            raise self.error(values.index(value), problem)
        return values

    def required_cells(self, column: str) -> list[str]:
        """Return a column in which every row must have a value."""
        values = self.cells(column)
        if "" in values:
            raise self.error(values.index(""), f"the column '{column}' is empty.")
        return values


@dataclass(frozen=True)
class Sheet:
    """A sheet is one way to read a file as rows: a worksheet, or text split at one separator."""

    path: Path
    header: list[str]
    """It is empty until the header row has been found."""
    body: Callable[[], Rows]
    name: str = ""
    """Only a worksheet has a name."""

    def top_rows(self) -> list[list[str]]:
        """Return the first few rows under the header, without the blank ones."""
        return [cells for _, cells in itertools.islice(self.body(), _TOP_ROWS) if any(cells)]

    def with_header(self, is_header: Callable[[list[str]], bool]) -> "Sheet | None":
        """Take the first top row that passes `is_header` as the header, or else return None."""
        for count, (_, cells) in enumerate(itertools.islice(self.body(), _TOP_ROWS), 1):
            if any(cells) and is_header(cells):
                return Sheet(self.path, cells, partial(_skip_rows, self.body, count), self.name)
        return None

    def find(self, name: str) -> str | None:
        """Return a column's name as the header spells it, or None if there is no such column."""
        for column in self.header:
            if column and name_key(column) == name_key(name):
                return column
        return None

    def read(self, names: Iterable[str]) -> Table:
        """Read the named columns, skipping blank rows and repeats of the header."""
        keys = [name_key(name) for name in self.header]
        wanted = {name: keys.index(name_key(name)) for name in names}
        for name in wanted:
            if keys.count(name_key(name)) > 1:
                raise InputError(f"{self.path} has two columns named '{name}'. Remove one.")
        table = Table(self.path, {name: [] for name in wanted}, [])
        folded_header = [name.casefold() for name in self.header]
        for line, cells in self.body():
            if line > limits.TABLE_ROWS + _TOP_ROWS or len(table.lines) == limits.TABLE_ROWS:
                raise _too_long(self.path)
            if not any(cells) or [cell.casefold() for cell in cells] == folded_header:
                continue
            table.lines.append(line)
            if len(table.lines) * len(wanted) > limits.TABLE_CELLS:
                raise InputError(
                    f"{self.path} has more cells than the limit of {limits.TABLE_CELLS:,}."
                )
            if any(cells[len(keys) :]):
                raise table.error(
                    -1, "more cells than the header. Quote values that hold the separator."
                )
            for name, position in wanted.items():
                table.columns[name].append(cells[position] if position < len(cells) else "")
        if not table.lines:
            raise InputError(f"{self.path} has a header and no rows.")
        return table


def read_sheets(path: Path, *extra_parsers: Callable[[str], Rows]) -> list[Sheet]:
    """List the ways to read a file: each worksheet, or its text split at each separator.

    `extra_parsers` are further ways to split text into cells.
    """
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        sheets = worksheets(path).items()
        return [Sheet(path, [], partial(_strip_cells, rows), name) for name, rows in sheets]
    text = read_text(path)
    if text.count("\n") > limits.TABLE_ROWS + _TOP_ROWS:
        raise _too_long(path)
    parsers: list[Callable[[str], Rows]] = [
        *(partial(_parse_csv, path, separator) for separator in _SEPARATORS),
        *extra_parsers,
    ]
    return [Sheet(path, [], partial(_strip_cells, partial(parse, text))) for parse in parsers]


def choose_sheet(sheets: Iterable[Sheet | None]) -> Sheet | None:
    """Return the first sheet that is not None. Several worksheets are refused as ambiguous."""
    matches = filter(None, sheets)
    first = next(matches, None)
    if first and first.name:
        names = [first.name, *(sheet.name for sheet in matches)]
        if len(names) > 1:
            raise InputError(
                f"{first.path} has such a table on several sheets: {listing(names)}. "
                "Join them in one, or hide the others."
            )
    return first


def sheet_with_columns(sheets: Sequence[Sheet], required: Iterable[str]) -> Sheet | None:
    """Find the sheet that has a header row with all the required columns."""
    keys = set(map(name_key, required))

    def is_header(cells: list[str]) -> bool:
        return keys <= set(map(name_key, cells))

    return choose_sheet(sheet.with_header(is_header) for sheet in sheets)


def guess_sheet(sheets: Sequence[Sheet]) -> Sheet:
    """Guess the sheet and its header for an error message, when no header has the right columns.

    The guess is the widest sheet, and the first of its rows that is nearly full.
    """

    def count_filled(cells: list[str]) -> int:
        return sum(map(bool, cells))

    def median_width(sheet: Sheet) -> int:
        widths = sorted(map(count_filled, sheet.top_rows()))
        return widths[len(widths) // 2] if widths else 0

    sheet = max(sheets, key=median_width)
    min_width = 0.75 * median_width(sheet)
    return sheet.with_header(lambda cells: count_filled(cells) >= min_width) or sheet


def missing_header_message(sheet: Sheet, required: Sequence[str]) -> str:
    present = listing((repr(name[:60]) for name in sheet.header if name), most=30)
    return (
        f"{sheet.path} has no header row with the columns {', '.join(required)}. "
        f"It has: {present or 'nothing'}."
    )


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """Read the required columns of a file, and those of the optional ones that it has."""
    sheets = read_sheets(path)
    sheet = sheet_with_columns(sheets, required)
    if not sheet:
        raise InputError(missing_header_message(guess_sheet(sheets), required))
    return sheet.read(name for name in (*required, *optional) if sheet.find(name))


def _too_long(path: Path) -> InputError:
    return InputError(f"{path} has more rows than the limit of {limits.TABLE_ROWS:,}.")


def _skip_rows(rows: Callable[[], Rows], count: int) -> Rows:
    return itertools.islice(rows(), count, None)


def _strip_cells(rows: Callable[[], Rows]) -> Rows:
    for line, cells in rows():
        yield line, [cell.strip().strip("\0\u200b\ufeff") for cell in cells]


def _parse_csv(path: Path, separator: str, text: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Is a quote left open?"
        ) from error

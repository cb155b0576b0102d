"""Tables as spreadsheets save them: CSV or a workbook, with titles above and blank rows."""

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
_CONTROL = re.compile(r"[\x00-\x1f]")
_SPOILT = re.compile(
    r"#(N/A|NV|REF!|VALUE!|NAME\?|NUM!|NULL!|DIV/0!|#+)|[0-9]([.,][0-9]+)?[Ee]\+[1-9][0-9]"
)


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]
    lines: list[int]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")

    def cells(self, column: str) -> list[str]:
        """A column with no value that would silently make one more class or client."""
        values = self.columns[column]
        for value in dict.fromkeys(values):
            if _CONTROL.search(value):
                problem = f"the {column} {value!r} holds a control character."
            elif _SPOILT.fullmatch(value):
                problem = f"the {column} is '{value}': a spreadsheet has lost its true value."
            else:
                continue
            raise self.error(values.index(value), problem)
        return values

    def filled(self, column: str) -> list[str]:
        """A column in which every row must have a value."""
        if "" in (values := self.cells(column)):
            raise self.error(values.index(""), f"the column '{column}' is empty.")
        return values


@dataclass(frozen=True)
class Sheet:
    """One reading of a file: a worksheet, or text cut at one separator."""

    path: Path
    header: list[str]
    """Empty until it is found."""
    body: Callable[[], Rows]
    name: str = ""

    def top(self) -> list[list[str]]:
        return [cells for _, cells in itertools.islice(self.body(), _TOP_ROWS) if any(cells)]

    def headed_by(self, is_header: Callable[[list[str]], bool]) -> "Sheet | None":
        for at, (_, cells) in enumerate(itertools.islice(self.body(), _TOP_ROWS), 1):
            if any(cells) and is_header(cells):
                return Sheet(self.path, cells, partial(_after, self.body, at), self.name)
        return None

    def find(self, name: str) -> str | None:
        """The header's spelling of a name."""
        return next((one for one in self.header if one and name_key(one) == name_key(name)), None)

    def read(self, names: Iterable[str]) -> Table:
        keys = [name_key(name) for name in self.header]
        wanted = {name: keys.index(name_key(name)) for name in names}
        for name in wanted:
            if keys.count(name_key(name)) > 1:
                raise InputError(f"{self.path} has two columns named '{name}'. Remove one.")
        table = Table(self.path, {name: [] for name in wanted}, [])
        folded = [name.casefold() for name in self.header]
        for line, cells in self.body():
            if line > limits.TABLE_ROWS + _TOP_ROWS or len(table.lines) == limits.TABLE_ROWS:
                raise _too_long(self.path)
            if not any(cells) or [cell.casefold() for cell in cells] == folded:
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


def readings(path: Path, *further: Callable[[str], Rows]) -> list[Sheet]:
    """`further` are other ways to cut text into cells."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        sheets = worksheets(path).items()
        return [Sheet(path, [], partial(_tidied, rows), name) for name, rows in sheets]
    text = read_text(path)
    if text.count("\n") > limits.TABLE_ROWS + _TOP_ROWS:
        raise _too_long(path)
    cutters: list[Callable[[str], Rows]] = [
        *(partial(_cut, path, one) for one in _SEPARATORS),
        *further,
    ]
    return [Sheet(path, [], partial(_tidied, partial(cut, text))) for cut in cutters]


def the_one(matches: Iterable[Sheet | None]) -> Sheet | None:
    """The first reading that fits. Of several worksheets, none is more right than another."""
    found = filter(None, matches)
    first = next(found, None)
    if first and first.name and (others := [one.name for one in found]):
        raise InputError(
            f"{first.path} has such a table on several sheets: {listing([first.name, *others])}. "
            "Join them in one, or hide the others."
        )
    return first


def with_columns(sheets: Sequence[Sheet], required: Iterable[str]) -> Sheet | None:
    keys = set(map(name_key, required))
    return the_one(one.headed_by(lambda cells: keys <= set(map(name_key, cells))) for one in sheets)


def likeliest(sheets: Sequence[Sheet]) -> Sheet:
    """For a message, when no header fits: under the first of the fullest rows."""

    def filled(cells: list[str]) -> int:
        return sum(map(bool, cells))

    def usual_width(sheet: Sheet) -> int:
        widths = sorted(map(filled, sheet.top()))
        return widths[len(widths) // 2] if widths else 0

    sheet = max(sheets, key=usual_width)
    least = 0.75 * usual_width(sheet)
    return sheet.headed_by(lambda cells: filled(cells) >= least) or sheet


def no_such_header(sheet: Sheet, required: Sequence[str]) -> str:
    found = listing((repr(name[:60]) for name in sheet.header if name), most=30)
    return (
        f"{sheet.path} has no header row with the columns {', '.join(required)}. "
        f"It has: {found or 'nothing'}."
    )


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    if not (sheet := with_columns(sheets := readings(path), required)):
        raise InputError(no_such_header(likeliest(sheets), required))
    return sheet.read(name for name in (*required, *optional) if sheet.find(name))


def _too_long(path: Path) -> InputError:
    return InputError(f"{path} has more rows than the limit of {limits.TABLE_ROWS:,}.")


def _after(rows: Callable[[], Rows], count: int) -> Rows:
    return itertools.islice(rows(), count, None)


def _tidied(rows: Callable[[], Rows]) -> Rows:
    for line, cells in rows():
        yield line, [cell.strip().strip("\0\u200b\ufeff") for cell in cells]


def _cut(path: Path, separator: str, text: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Is a quote left open?"
        ) from error

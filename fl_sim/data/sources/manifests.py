"""Images listed in a table, whose columns are named for their roles or in `columns`."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fl_sim.data.checks.columns import (
    flags_to_try,
    is_image_name,
    numbered_flag,
    patient_columns,
    patients_folder,
)
from fl_sim.data.checks.patients import in_file_names
from fl_sim.data.partitions.partition_file import read_splits
from fl_sim.data.partitions.samples import split_code
from fl_sim.data.sources.columns import (
    as_columns,
    fields_of,
    filled_in,
    flag_for,
    is_of_the_file,
    is_unknown,
    values_of_files,
)
from fl_sim.data.sources.image_paths import locate
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import Entries
from fl_sim.io.tables import (
    Sheet,
    Table,
    choose_sheet,
    guess_sheet,
    missing_header_message,
    read_sheets,
    sheet_with_columns,
)
from fl_sim.io.workbooks import Rows
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import ROLES
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, plain_integer

_NAMED = ("client", "domain", "group")


def manifest_entries(path: Path, settings: Settings, reader: LabelReader) -> Entries:
    sheet, roles = _open(path, settings)
    sources = {role: _columns_of(sheet, role, named, settings) for role, named in roles.items()}
    used = dict.fromkeys(name for names in sources.values() for name in names)
    others = [name for name in sheet.header if name and name not in used]
    suspects = [name for name in patient_columns(others) if sheet.header.count(name) == 1]
    cells = sheet.read([*used, *suspects])
    table, labelled = _by_role(cells, roles, sources, settings)
    labels, notes = reader.read_table(labelled)
    present = [name for name in _NAMED if any(table.columns.get(name, ()))]
    columns = {
        name: table.cells(name) if name == "group" else table.required_cells(name)
        for name in present
    }
    if settings.columns and "split" not in settings.columns and _is_no_split(table):
        table.columns.pop("split")
        text = "the column 'split' is not used, since it does not say train, val or test."
        notes.append(Diagnostic.warning("unused-split", text))
    splits = read_splits(table)
    if "group" in columns:
        columns["group"] = _one_spelling_each(columns["group"])
    located, repeats, on_files = locate(table, settings)
    notes += _merge_repeats(table, repeats, labels, [splits, *columns.values()])
    if "group" not in columns and "group" not in settings.columns:
        unused = _unused_patients(cells, suspects, table.columns["path"], settings)
        notes += unused or in_file_names(table.columns["path"], len(set(labels)), settings)
    notes += reader.label_diagnostics(labels)
    if others:
        text = f"ignored the manifest's columns {listing(others)}."
        notes.insert(0, Diagnostic.note("unused-columns", text))

    def kept(values: list[Any]) -> list[Any]:
        return [values[row] for row, _ in located]

    return Entries(
        files=[file for _, file in located],
        labels=kept(labels),
        splits=kept(splits),
        columns={name: kept(values) for name, values in columns.items()},
        diagnostics=notes + on_files,
        left_out=len(table.lines) - len({row for row, _ in located}),
    )


def _open(path: Path, settings: Settings) -> tuple[Sheet, dict[str, str]]:
    """The table, and what stands for each role that it has."""
    given = settings.columns
    sheets = read_sheets(path, partial(_cut_at_spaces, "path" not in given))
    if bare := choose_sheet(_without_header(sheet, given) for sheet in sheets):
        if len(bare.header) > 2 and "label" not in given:
            raise InputError(
                f"{path} has {len(bare.header)} columns and no header. Name them by number, as in "
                f"{numbered_flag(bare.top_rows(), given)}."
            )
        return bare, {
            role: name for role, name in ({"path": "1", "label": "2"} | given).items() if name
        }
    roles = {"path": "path", "label": "label"} | given
    required = fields_of(roles["path"]) or [roles["path"]]
    required += ["label"] * ("label" not in given)
    if not (sheet := sheet_with_columns(sheets, required)):
        raise _lacking(guess_sheet(sheets), required, settings)
    roles = {role: role for role in ROLES if sheet.find(role)} | roles
    return sheet, {role: name for role, name in roles.items() if name or role == "label"}


def _lacking(sheet: Sheet, names: list[str], settings: Settings) -> InputError:
    hint = flags_to_try(sheet, settings.columns, settings.task)
    return InputError(f"{missing_header_message(sheet, names)}\n{hint}")


def _cut_at_spaces(paths_first: bool, text: str) -> Rows:
    for line, row in enumerate(io.StringIO(text), 1):
        words = row.split()
        is_one_path = paths_first and len(words) > 2 and is_image_name(words[-2])
        yield line, row.strip().rsplit(maxsplit=1) if is_one_path else words


def _without_header(sheet: Sheet, given: Mapping[str, str]) -> Sheet | None:
    """Such a list's columns are named 1, 2 and so on."""
    first = next(iter(sheet.top_rows()), [])
    by_number = all(map(str.isdecimal, fields_of(path := given.get("path", "")) or [path]))
    if sum(map(bool, first)) < 2 or not (by_number or (not path and is_image_name(first[0]))):
        return None
    width = max(at for at, cell in enumerate(first, 1) if cell)
    return replace(sheet, header=[str(number + 1) for number in range(width)])


def _columns_of(sheet: Sheet, role: str, named: str, settings: Settings) -> list[str]:
    """List them as the header spells them. A part of a path, or DICOM's PatientID, is in none."""

    def spelt(name: str) -> str:
        if found := sheet.find(name.strip().strip("\"'")):
            return found
        raise _lacking(sheet, [name], settings)

    if sheet.find(named):
        return [spelt(named)]
    if is_of_the_file(named, role):
        return []
    if fields := fields_of(named):
        return [spelt(one) for one in fields if sheet.find(one) or not is_of_the_file(one, role)]
    names: list[str] = []
    for item in named.split(",") if role == "label" else [named]:
        ends = item.split("..", 1) if role == "label" and not sheet.find(item) else [item]
        first, *_, last = sorted(sheet.header.index(spelt(end)) for end in (ends[0], ends[-1]))
        names += filter(None, sheet.header[first : last + 1])
    return names


def _by_role(
    cells: Table, roles: Mapping[str, str], sources: Mapping[str, list[str]], settings: Settings
) -> tuple[Table, Table]:
    """A column for each role, and the columns of the labels."""
    values: dict[str, list[str]] = {}
    spellings = {name_key(name): name for name in cells.columns}

    def read(name: str, role: str) -> list[str]:
        column = spellings.get(name_key(name.strip("\"'")))
        if column is None:
            return values_of_files(name, replace(cells, columns=values).required_cells("path"))
        if role != "group":
            return cells.required_cells(column)
        ids = ["" if is_unknown(cell) else cell for cell in cells.cells(column)]
        if role in settings.columns and not any(ids):
            raise cells.error(0, f"the column '{column}' is empty in every row.")
        return ids

    for role in (role for role in ROLES if role in roles):
        named, columns = roles[role], sources[role]
        if fields := fields_of(named):
            values[role] = filled_in(named, [read(field, role) for field in fields])
        elif not columns:
            values[role] = read(named, role)
        elif role == "group" or (role != "label" and role in settings.columns):
            values[role] = read(columns[0], role)
        elif role != "label":
            values[role] = cells.columns[columns[0]]
    labelled = {name: cells.columns[name] for name in sources["label"]}
    if "label" in values or "label" not in settings.columns:
        labelled = {"label": values.get("label") or labelled[sources["label"][0]]}
    return replace(cells, columns=values), replace(cells, columns=labelled)


def _one_spelling_each(ids: list[str]) -> list[str]:
    """A spreadsheet may have made 7 or 7.0 of some of a patient's 007s."""
    keys = {one: re.sub(r"^0+(?=[0-9]+$)", "", plain_integer(one)) for one in sorted(set(ids))}
    chosen = {key: one for one, key in reversed(keys.items())}
    return [chosen[keys[one]] for one in ids]


def _merge_repeats(
    table: Table, repeats: Mapping[int, int], labels: list[Any], others: list[list[Any]]
) -> list[Diagnostic]:
    """Some sets have a row for each box or each finding."""
    for row, first in repeats.items():
        are_findings = isinstance(labels[row], tuple)
        if any(column[row] != column[first] for column in others + [labels] * (not are_findings)):
            raise table.error(
                row,
                f"{table.columns['path'][row]} is also on line {table.lines[first]}, with other "
                "values. List it once or, if each row is a finding, give `--task multi-label`.",
            )
        if are_findings:
            labels[first] += labels[row]
    if not repeats:
        return []
    text = f"took {len(repeats):,} further rows of an image together with its first."
    return [Diagnostic.note("repeated-rows", text)]


def _is_no_split(table: Table) -> bool:
    values = set(table.columns.get("split", ())) - {""}
    return bool(values) and all(split_code(value) is None for value in values)


def _unused_patients(
    cells: Table, suspects: list[str], paths: list[str], settings: Settings
) -> list[Diagnostic]:
    """Only an id that repeats can be on two sides."""
    named = {name: list(filter(None, cells.columns[name])) for name in suspects}
    repeated = [name for name, ids in named.items() if 1 < len(set(ids)) < len(ids)]
    if not (name := next(iter(repeated), None) or patients_folder(paths[0])):
        return []
    roles = settings.columns | {"group": name}
    text = (
        f"'{name}' looks like a patient's id, and is not used, so a patient can be in both train "
        "and test, which inflates the scores. If it is none, give group= with no column. To make "
        f"it the `group`, give {flag_for(roles)}."
    )
    return [Diagnostic.warning("unused-patients", text, columns=as_columns(roles))]

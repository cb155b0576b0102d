"""Images listed in a table, whose columns are named for their roles or by `columns`."""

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
from fl_sim.data.checks.patients import diagnose_ids_in_file_names
from fl_sim.data.partitions.partition_file import read_splits
from fl_sim.data.partitions.samples import split_code
from fl_sim.data.sources.bags import with_bags, with_series
from fl_sim.data.sources.columns import (
    as_columns,
    fields_of,
    fill_template,
    flag_for,
    is_file_field,
    is_unknown,
    values_of_files,
)
from fl_sim.data.sources.image_paths import locate, locate_masks
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import Entries
from fl_sim.data.sources.mask_pairs import with_structures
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
from fl_sim.settings.subgroups import SubgroupColumn
from fl_sim.settings.values import ROLES
from fl_sim.utils.diagnostics import UNUSED_PATIENTS, Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, plain_integer

_TARGETS = ("label", "mask")
_NAME_ROLES = ("client", "domain", "group", "bag")


def manifest_entries(path: Path, settings: Settings, reader: LabelReader) -> Entries:
    """List the images in a manifest, with what their rows say of them."""
    sheet, roles = _open(path, settings, reader.target_role)
    sources = {role: _columns_of(sheet, role, named, settings) for role, named in roles.items()}
    used = dict.fromkeys(name for names in sources.values() for name in names)
    reported = _subgroup_columns(sheet, settings)
    others = [name for name in sheet.header if name and name not in used]
    unused = [name for name in others if name not in reported.values()]
    likely_ids = [name for name in patient_columns(others) if sheet.header.count(name) == 1]
    cells = sheet.read([*used, *likely_ids, *reported.values()])
    table, label_table = _by_role(cells, roles, sources, settings)

    labels, diagnostics = reader.read_table(label_table)
    columns = _name_columns(table)
    if settings.columns and "split" not in settings.columns and _has_unusable_split(table):
        table.columns.pop("split")
        text = "the column 'split' is not used, since it does not say train, val or test."
        diagnostics.append(Diagnostic.warning("unused-split", text))
    splits = read_splits(table)
    located = locate(table, settings)
    diagnostics += _merge_repeats(table, located.repeats, labels, [splits, *columns.values()])

    if "group" not in columns and "group" not in settings.columns:
        paths = table.columns["path"]
        in_columns = _diagnose_unused_ids(cells, likely_ids, paths, settings)
        diagnostics += in_columns or diagnose_ids_in_file_names(paths, len(set(labels)), settings)
    diagnostics += reader.label_diagnostics(labels)
    if unused:
        text = f"ignored the manifest's columns {listing(unused)}."
        diagnostics.insert(0, Diagnostic.note("unused-columns", text))

    rows = [row for row, _ in located.files]
    masks = locate_masks(table, labels, located, settings) if "mask" in roles else None
    entries = Entries(
        files=[file for _, file in located.files],
        labels=[""] * len(rows) if masks else _select(labels, rows),
        masks=masks,
        splits=_select(splits, rows),
        columns={name: _select(values, rows) for name, values in columns.items()},
        diagnostics=diagnostics + located.diagnostics,
        left_out=len(table.lines) - len(set(rows)),
        attributes={name: _select(cells.cells(column), rows) for name, column in reported.items()},
    )
    entries = with_series(entries, settings)
    if entries.masks:
        _refuse_shared_masks(entries, path)
        entries.masks = with_structures(entries.masks)
    return with_bags(entries, settings)


def _refuse_shared_masks(entries: Entries, path: Path) -> None:
    """Refuse a row whose folder has several images or series, but one mask."""
    by_row: dict[int, list[str]] = {}
    for file, masks in zip(entries.files, entries.masks or (), strict=False):
        by_row.setdefault(id(masks), []).append(file.name)  # a row's files share one tuple
    for names in (names for names in by_row.values() if len(names) > 1):
        raise InputError(
            f"a row of {path} gives one mask to {listing(names, most=4)}. Name one image, or a "
            "folder with one series."
        )


def _subgroup_columns(sheet: Sheet, settings: Settings) -> dict[str, str]:
    """Map each name in `subgroups` that the sheet has to the header's spelling of it."""
    names = [SubgroupColumn.parse(item).name for item in settings.subgroups]
    columns = {name: sheet.find(name) for name in names}
    return {name: column for name, column in columns.items() if column}


def manifest_header(path: Path, settings: Settings, reader: LabelReader) -> list[str]:
    return [name for name in _open(path, settings, reader.target_role)[0].header if name]


def _select(values: list[Any], rows: list[int]) -> list[Any]:
    return [values[row] for row in rows]


def _open(path: Path, settings: Settings, target: str) -> tuple[Sheet, dict[str, str]]:
    """Choose the sheet, and return it with the column or the template of each of its roles.

    `target` is the one of the roles label and mask that the task reads.
    """
    given = settings.columns
    sheets = read_sheets(path, partial(_split_at_spaces, "path" not in given))
    headless = choose_sheet(_without_header(sheet, given) for sheet in sheets)
    if headless:
        if len(headless.header) > 2 and target not in given:
            flag = numbered_flag(headless.top_rows(), given).replace("label=", f"{target}=")
            raise InputError(
                f"{path} has {len(headless.header)} columns and no header. Name them by number, "
                f"as in {flag}."
            )
        roles = {"path": "1", target: "2"} | given
        return headless, {role: name for role, name in roles.items() if name}
    roles = {"path": "path", target: target} | given
    required = fields_of(roles["path"]) or [roles["path"]]
    if target not in given:
        required.append(target)
    sheet = sheet_with_columns(sheets, required)
    if not sheet:
        raise _missing_columns_error(guess_sheet(sheets), required, settings)
    roles = {role: role for role in ROLES if role not in _TARGETS and sheet.find(role)} | roles
    return sheet, {role: name for role, name in roles.items() if name or role == target}


def _missing_columns_error(sheet: Sheet, names: list[str], settings: Settings) -> InputError:
    hint = flags_to_try(sheet, settings.columns, settings.task)
    return InputError(f"{missing_header_message(sheet, names)}\n{hint}")


def _split_at_spaces(paths_first: bool, text: str) -> Rows:
    """Split each line of a plain list into words, but keep a path with spaces in one piece."""
    for line, row in enumerate(io.StringIO(text), 1):
        words = row.split()
        is_one_path = paths_first and len(words) > 2 and is_image_name(words[-2])
        yield line, row.strip().rsplit(maxsplit=1) if is_one_path else words


def _without_header(sheet: Sheet, given: Mapping[str, str]) -> Sheet | None:
    """Name the columns 1, 2 and so on if a sheet has no header, or else return None."""
    first = next(iter(sheet.top_rows()), [])
    filled = [number for number, cell in enumerate(first, 1) if cell]
    if len(filled) < 2:
        return None
    path = given.get("path", "")
    is_by_number = all(map(str.isdecimal, fields_of(path) or [path]))
    starts_with_image = not path and is_image_name(first[0])
    if not (is_by_number or starts_with_image):
        return None
    return replace(sheet, header=[str(number + 1) for number in range(filled[-1])])


def _columns_of(sheet: Sheet, role: str, named: str, settings: Settings) -> list[str]:
    """List the columns that a role reads, as the header spells them.

    A part of a path, or DICOM's PatientID, needs no column.
    """

    def column(name: str) -> str:
        found = sheet.find(name.strip().strip("\"'"))
        if not found:
            raise _missing_columns_error(sheet, [name], settings)
        return found

    if sheet.find(named):
        return [column(named)]
    if is_file_field(named, role):
        return []
    fields = fields_of(named)
    if fields:
        return [
            column(name) for name in fields if sheet.find(name) or not is_file_field(name, role)
        ]
    if role == "mask" and "," in named:
        template = "|".join(f"{{{name.strip()}}}" for name in named.split(","))
        raise InputError(f"for masks in several columns, give {flag_for({'mask': template})}.")
    if role != "label":
        return [column(named)]
    # Labels may be in several columns, as in A,B or A..Z.
    names: list[str] = []
    for item in named.split(","):
        ends = [item] if sheet.find(item) else item.split("..", 1)
        positions = [sheet.header.index(column(end)) for end in ends]
        names += filter(None, sheet.header[min(positions) : max(positions) + 1])
    return names


def _by_role(
    cells: Table, roles: Mapping[str, str], sources: Mapping[str, list[str]], settings: Settings
) -> tuple[Table, Table]:
    """Make one table with a column for each role, and another with the columns of labels."""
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

    for role in ROLES:  # `path` is first, since other roles may be parts of it
        if role not in roles:
            continue
        named, columns = roles[role], sources[role]
        fields = fields_of(named)
        if fields:
            values[role] = fill_template(named, [read(field, role) for field in fields])
        elif not columns:
            values[role] = read(named, role)
        elif role == "label":
            continue  # the task reads these columns
        elif role == "group" or role in settings.columns:
            values[role] = read(columns[0], role)
        else:
            values[role] = cells.columns[columns[0]]
    if "mask" in values:
        return replace(cells, columns=values), replace(cells, columns={"mask": values["mask"]})
    labels = {name: cells.columns[name] for name in sources["label"]}
    if "label" in values or "label" not in settings.columns:
        labels = {"label": values.get("label") or labels[sources["label"][0]]}
    return replace(cells, columns=values), replace(cells, columns=labels)


def _name_columns(table: Table) -> dict[str, list[str]]:
    """Read those of client, domain, group and bag that have values. Only a group may be blank."""
    columns = {}
    for role in _NAME_ROLES:
        if not any(table.columns.get(role, ())):
            continue
        if role == "group":
            columns[role] = _unify_ids(table.cells(role))
        else:
            columns[role] = table.required_cells(role)
    return columns


def _unify_ids(ids: list[str]) -> list[str]:
    """Give each patient one spelling, since a spreadsheet may have turned 007 into 7 or 7.0."""
    keys = {name: re.sub(r"^0+(?=[0-9]+$)", "", plain_integer(name)) for name in sorted(set(ids))}
    first_spelling = {key: name for name, key in reversed(keys.items())}
    return [first_spelling[keys[name]] for name in ids]


def _merge_repeats(
    table: Table, repeats: Mapping[int, int], labels: list[Any], others: list[list[Any]]
) -> list[Diagnostic]:
    """Merge an image's rows into its first, since some sets have a row for each box or label."""
    for row, first in repeats.items():
        labels_add_up = isinstance(labels[row], tuple)
        must_agree = others if labels_add_up else [*others, labels]
        if any(column[row] != column[first] for column in must_agree):
            raise table.error(
                row,
                f"{table.columns['path'][row]} is also on line {table.lines[first]}, with other "
                "values. List it once or, if each row is one label, give `--task multi-label`.",
            )
        if labels_add_up:
            labels[first] += labels[row]
    if not repeats:
        return []
    text = f"merged {len(repeats):,} rows into earlier rows that name the same image."
    return [Diagnostic.note("repeated-rows", text)]


def _has_unusable_split(table: Table) -> bool:
    values = set(table.columns.get("split", ())) - {""}
    return bool(values) and all(split_code(value) is None for value in values)


def _diagnose_unused_ids(
    cells: Table, likely_ids: list[str], paths: list[str], settings: Settings
) -> list[Diagnostic]:
    """Warn of a column or a folder that looks like a patient's id, and is not the `group`."""
    # Only an id that repeats can be in two splits.
    values = {name: list(filter(None, cells.columns[name])) for name in likely_ids}
    repeated = [name for name, ids in values.items() if 1 < len(set(ids)) < len(ids)]
    name = repeated[0] if repeated else patients_folder(paths[0])
    if not name:
        return []
    roles = settings.columns | {"group": name}
    text = (
        f"'{name}' looks like a patient's id, and is not used, so a patient can be in both train "
        "and test, which inflates the scores. If it is not an id, add an empty group= to "
        "--columns. To "
        f"make it the `group`, give {flag_for(roles)}."
    )
    return [Diagnostic.warning(UNUSED_PATIENTS, text, columns=as_columns(roles))]

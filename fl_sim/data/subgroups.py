"""Reading each image's subgroups, such as its patient's sex or age band."""

import bisect
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.sources.columns import is_file_field, values_of_files
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.manifests import manifest_header
from fl_sim.data.sources.registry import listed_files
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.settings.fields import Settings
from fl_sim.settings.subgroups import SubgroupColumn
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.names import name_key, natural_order, plain_integer, unify

MISSING = "(missing)"
_FILE = "subgroups.safetensors"
_BLANKS = ("", "na", "n/a", "nan", "null", "<na>", "?", "-")
_MISSING_CODES = (1, 9, 99, 999, 9999)
# 1,000 may be a thousand or one. DICOM writes an age as 054Y.
_NUMBER = re.compile(r"([+-]?[0-9]+(?:\.[0-9]*|,(?![0-9]{3}$)[0-9]+)?)[Yy]?")
_OPEN_RANGE = re.compile(r"(?:>=?|≥) ?([0-9]+)|([0-9]+) ?\+")  # as de-identified ages end

Subgroups = dict[str, dict[str, np.ndarray]]
"""By column and value, the positions in the image cache of a subgroup's images."""


class MissingColumnError(InputError):
    """The data has no column of a name that `subgroups` gives."""

    def __init__(self, column: str, data: Path, hint: str) -> None:
        super().__init__(f"`subgroups` names '{column}', which {data} does not have. {hint}")
        self.column = column


def read_subgroups(images: ImageCache, settings: Settings, reader: LabelReader) -> Subgroups:
    """Sort the images of `data` into the subgroups that the setting names."""
    if not settings.subgroups:
        return {}
    entries = listed_files(settings.data, settings, reader)
    paths = images.columns.get("path", [])
    rows = {file.name: row for row, file in enumerate(entries.files)} if entries else {}
    subgroups = {}
    for column in map(SubgroupColumn.parse, settings.subgroups):
        if entries and column.name in entries.attributes:
            by_row = entries.attributes[column.name]
            cells = [by_row[rows[path]] if path in rows else "" for path in paths]
        else:
            cells = _cells_without_table(column.name, images, settings, reader)
        subgroups[column.name] = _group(column, cells, images)
    return subgroups


def _cells_without_table(
    name: str, images: ImageCache, settings: Settings, reader: LabelReader
) -> list[str]:
    """Read a role, such as `domain`, or a part of each path, such as `folder2`."""
    roles = [role for role in ("client", "domain") if role in images.columns]
    if name_key(name) in roles:
        return images.columns[name_key(name)]
    if "path" in images.columns and is_file_field(name, "subgroup"):
        return values_of_files(name, images.columns["path"])
    data = Path(settings.data)
    if "path" not in images.columns or data.is_dir() or data.suffix.lower() == ".zip":
        hint = "To report by other columns, list the images in a manifest that has them."
    else:
        hint = suggestion(name, manifest_header(data, settings, reader))
    raise MissingColumnError(name, data, hint)


def _group(column: SubgroupColumn, cells: list[str], images: ImageCache) -> dict[str, np.ndarray]:
    distinct = list(dict.fromkeys(cell for cell in cells if name_key(cell) not in _BLANKS))
    if column.cuts:
        names = _range_names(column.cuts)
        values = {}
        numbers = {cell: _as_number(cell, column.cuts) for cell in distinct}
        _refuse_missing_codes(column.name, [one for one in numbers.values() if one is not None])
        for cell, number in numbers.items():
            if number is None:
                raise InputError(
                    f"`subgroups` cuts '{column.name}' into ranges, and for "
                    f"{images.describe(cells.index(cell))} it is '{cell}', which is no plain "
                    "number. Correct it, or leave it blank."
                )
            values[cell] = names[bisect.bisect_right(column.cuts, number)]
    else:
        values = dict(zip(distinct, unify(list(map(plain_integer, distinct))), strict=True))
        names = natural_order(set(values.values()))
        if len(names) > limits.SUBGROUPS:
            raise InputError(
                f"'{column.name}' has {len(names):,} values, and `subgroups` takes "
                f"{limits.SUBGROUPS}. If they are numbers, give cut points, as {column.name}:50:70."
            )
    by_image = np.array([values.get(cell, MISSING) for cell in cells])
    groups = {name: np.flatnonzero(by_image == name) for name in (*names, MISSING)}
    return {name: indices for name, indices in groups.items() if len(indices)}


def _refuse_missing_codes(column: str, numbers: list[float]) -> None:
    """Refuse a number such as -1 or 999 that lies far from the rest, as a code for missing does."""
    usual = [number for number in numbers if abs(number) not in _MISSING_CODES or 0 < number < 99]
    for number in sorted(set(numbers).difference(usual)) if usual else ():
        if number < 0 < min(usual) or abs(number) > 3 * max(map(abs, usual)):
            raise InputError(
                f"'{column}' has the value {number:g}, and its others are from {min(usual):g} to "
                f"{max(usual):g}. If it stands for a missing value, leave those cells blank. If "
                "not, change it a little."
            )


def _range_names(cuts: tuple[float, ...]) -> list[str]:
    inner = [f"{low:.10g} to under {high:.10g}" for low, high in pairwise(cuts)]
    return [f"under {cuts[0]:.10g}", *inner, f"{cuts[-1]:.10g} and over"]


def in_order(column: str, values: set[str], settings: Settings) -> list[str]:
    """Sort the values that several sites have, as those of one site would be."""
    columns = map(SubgroupColumn.parse, settings.subgroups)
    cuts = next((item.cuts for item in columns if item.name == column), ())
    expected = [name for name in _range_names(cuts) if name in values] if cuts else []
    others = natural_order(values - {*expected, MISSING})
    return [name for name in (*expected, *others, MISSING) if name in values]


def _as_number(cell: str, cuts: tuple[float, ...]) -> float | None:
    """Read a number, or a range such as 90+ that lies above every cut point."""
    match = _NUMBER.fullmatch(cell)
    if match:
        return float(match[1].replace(",", "."))
    match = _OPEN_RANGE.fullmatch(cell)
    start = float(match[1] or match[2]) if match else None
    return start if start is not None and start >= cuts[-1] else None


def save_subgroups(folder: Path, subgroups: Subgroups) -> None:
    """Store them with a run, so that its report can be written again without the data."""
    if not subgroups:
        (folder / _FILE).unlink(missing_ok=True)
        return
    names = [(column, value) for column, groups in subgroups.items() for value in groups]
    tensors = {str(at): subgroups[column][value] for at, (column, value) in enumerate(names)}
    save_tensors(folder / _FILE, tensors, names)


def load_subgroups(folder: Path) -> Subgroups:
    if not (folder / _FILE).exists():
        return {}
    tensors, names = load_tensors(folder / _FILE)
    subgroups: Subgroups = {}
    for at, (column, value) in enumerate(names):
        subgroups.setdefault(column, {})[value] = tensors[str(at)].copy()
    return subgroups

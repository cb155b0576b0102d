"""The setting `columns`: the values that it can name, and how messages write it."""

import re
import shlex
from collections.abc import Mapping, Sequence

from fl_sim.data.sources.file_search import without_image_suffix
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import ROLES
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key, path_parts, plain_integer

PATIENT_ID = "PatientID"
"""As the group, this name means DICOM's attribute, unless a manifest has such a column."""
SERIES_ID = "SeriesInstanceUID"
"""As the bag, this name means that each DICOM series is one example."""
FIELD = re.compile(r"\{([^{}:]+)(?::0?([0-9]{1,2})d?)?\}")
"""A field of a template: {column}, or {column:03} to pad with zeros."""
AWAITS_PATIENT_ID = "\N{OBJECT REPLACEMENT CHARACTER}"
"""The placeholder for DICOM's PatientID in a group, until the file has been read."""
NO_ID = "(no id) "
"""The prefix of the group that an image has to itself if its patient is not given."""
_UNKNOWN = ("", "na", "n/a", "nan", "null", "none", "unknown", "?", "-", "<na>")


def as_columns(roles: Mapping[str, str]) -> str:
    return ",".join(f"{role}={roles[role]}" for role in ROLES if role in roles)


def flag_for(roles: Mapping[str, str], more: str = "") -> str:
    """Write the `--columns` flag that gives these roles, followed by `more`."""
    return f"`--columns {shlex.quote(as_columns(roles))}{more}`"


def fields_of(template: str) -> list[str]:
    return [field[1].strip() for field in FIELD.finditer(template)]


def wants_patient_ids(settings: Settings) -> bool:
    named = settings.columns.get("group", "")
    return name_key(PATIENT_ID) in map(name_key, fields_of(named) or [named])


def folder_level(name: str) -> int | None:
    """Return the number in a name such as folder1, which is the first folder of a path."""
    return _numbered("folder", name)


def name_parts(path: str) -> list[str]:
    """Cut a file's name, without its suffix, at underscores, hyphens and spaces."""
    stem = without_image_suffix((path_parts(path) or [""])[-1])
    return [part for part in re.split(r"[_\s-]+", stem) if part]


def is_file_field(name: str, role: str) -> bool:
    """Say whether a name stands for a part of an image's path, or for DICOM's PatientID."""
    is_patient_id = role == "group" and name_key(name) == name_key(PATIENT_ID)
    is_attribute = is_patient_id or (role == "bag" and name_key(name) == name_key(SERIES_ID))
    return role != "path" and bool(folder_level(name) or _numbered("name", name) or is_attribute)


def values_of_files(name: str, paths: list[str]) -> list[str]:
    """Give each image its value of a name for which `is_file_field` holds."""
    level = folder_level(name)
    if level:
        return folders_at(level, paths)
    number = _numbered("name", name)
    if number is None:
        return [AWAITS_PATIENT_ID] * len(paths)
    for path in paths:
        if len(name_parts(path)) < number:
            raise InputError(
                f"`columns` names name{number}, and the name of {path} has fewer parts. If it is "
                "not an image to classify, leave it out with `exclude`."
            )
    return [name_parts(path)[number - 1] for path in paths]


def fill_template(template: str, fields: Sequence[list[str]]) -> list[str]:
    """Fill a template from each of its fields' values. A row that lacks one is left blank."""
    texts = FIELD.split(template)[::3]  # what stands before, between and after the fields
    widths = [field[2] for field in FIELD.finditer(template)]

    def filled(row: tuple[str, ...]) -> str:
        cells = [
            plain_integer(cell).zfill(int(width or 0))
            for cell, width in zip(row, widths, strict=True)
        ]
        return texts[0] + "".join(cell + text for cell, text in zip(cells, texts[1:], strict=True))

    return [filled(row) if all(row) else "" for row in zip(*fields, strict=True)]


def is_unknown(patient: str) -> bool:
    return name_key(patient) in _UNKNOWN


def folders_at(level: int, paths: list[str]) -> list[str]:
    names = []
    for path in paths:
        folders = path_parts(path)[:-1]
        if len(folders) < level:
            raise InputError(
                f"`columns` names folder{level}, and {path} has {len(folders)} folders above it. "
                "If it is not an image to classify, leave it out with `exclude`."
            )
        names.append(folders[level - 1])
    return names


def _numbered(word: str, name: str) -> int | None:
    found = re.fullmatch(rf"{word} ?([1-9][0-9]?)", name_key(name))
    return int(found[1]) if found else None

"""The setting `columns`: what it can name, and how a message spells it."""

import re
import shlex
from collections.abc import Mapping

from fl_sim.basics.errors import InputError
from fl_sim.basics.names import name_key, path_parts
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import ROLES

PATIENT_ID = "PatientID"
"""As the group, it is DICOM's, unless a manifest has such a column."""


def flag_for(roles: Mapping[str, str], more: str = "") -> str:
    pairs = ",".join(f"{role}={roles[role]}" for role in ROLES if role in roles)
    return f"`--columns {shlex.quote(pairs)}{more}`"


def wants_patient_ids(settings: Settings) -> bool:
    return name_key(settings.columns.get("group", "")) == name_key(PATIENT_ID)


def folder_level(name: str) -> int | None:
    """folder1 is the first folder of an image's path."""
    level = re.fullmatch(r"folder ?([1-9][0-9]?)", name_key(name))
    return int(level[1]) if level else None


def folders_at(level: int, paths: list[str]) -> list[str]:
    names = []
    for path in paths:
        folders = path_parts(path)[:-1]
        if len(folders) < level:
            raise InputError(
                f"`columns` names folder{level}, and {path} has {len(folders)} folders above it. "
                "If it is no image to classify, leave it out with `exclude`."
            )
        names.append(folders[level - 1])
    return names

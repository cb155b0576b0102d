"""The dashed and underscored spellings of keys, and the wording of validation errors."""

import re
import reprlib

from pydantic import ValidationError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


def dashed(key: str) -> str:
    return key.replace("_", "-")


def underscored(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def describe_invalid(error: ValidationError) -> str:
    """Describe pydantic's first error in one sentence, with the key as a user types it."""
    first = error.errors()[0]
    problem = re.sub(r"^(Input |Value error, )", "", first["msg"])
    problem = problem.split(", unable to")[0]
    if not first["loc"]:
        return f"{problem}."
    key = dashed(str(first["loc"][0]))
    if first["type"] == "missing":
        return f"{key} is required."
    return f"{key} = {_BRIEF.repr(first['input'])} {problem}."

"""Keys as people type them, in what they give and in what they are told."""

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
    first = error.errors()[0]
    problem = re.sub(r"^(Input |Value error, )", "", first["msg"])
    problem = problem.split(", unable to")[0]
    if not first["loc"]:
        return f"{problem}."
    key = dashed(str(first["loc"][0]))
    return (
        f"{key} is required."
        if first["type"] == "missing"
        else f"{key} = {_BRIEF.repr(first['input'])} {problem}."
    )

"""The results of checks, as data. Callers go by their `code` and `severity`, not their text."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

Severity = Literal["note", "warning"]

UNUSED_PATIENTS = "unused-patients"
"""The code of a diagnostic that has found patients' ids, which the split does not use."""


@dataclass(frozen=True)
class Diagnostic:
    code: str
    severity: Severity
    """A note says what was done. A warning bears on the result, and is shown wherever that is."""
    message: str
    fix: dict[str, str] = field(default_factory=dict)
    """The settings that would fix it, if there are any. The message offers them too."""
    clients: tuple[str, ...] = ()
    """The clients that it is about, if it is about some."""

    @classmethod
    def note(cls, code: str, message: str, **fix: str) -> Self:
        return cls(code, "note", message, fix)

    @classmethod
    def warning(cls, code: str, message: str, **fix: str) -> Self:
        return cls(code, "warning", message, fix)


def messages(diagnostics: Iterable[Diagnostic], severity: Severity) -> list[str]:
    return [item.message for item in diagnostics if item.severity == severity]


def clients_of(diagnostics: Iterable[Diagnostic], code: str) -> tuple[str, ...]:
    return tuple(client for item in diagnostics if item.code == code for client in item.clients)

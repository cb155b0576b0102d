"""The errors that users see, and the pieces that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The settings or the data are wrong. Raised before training starts; exit status 2."""


class RunError(RuntimeError):
    """A run stopped. Its committed rounds are intact; exit status 1."""


class EngineError(RunError):
    """A worker process died or hung, which is no client's fault: a restart may cure it."""


class MachineError(RunError):
    """The disk or the memory failed, so leaving one client out would only hide the cause."""


class StopRequest(KeyboardInterrupt):
    """From `fl-sim stop`. It ends a whole sweep, as Ctrl-C does, and leaves as a RunError."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown ...": the nearest choice, or else all of them."""
    options = list(choices)
    if close := get_close_matches(word.lower(), options, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {listing(options, most=20)}." if options else "It takes none."


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def listing(names: Iterable[str], most: int = 8) -> str:
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest

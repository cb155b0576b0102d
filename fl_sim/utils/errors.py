"""The errors that users see, and the pieces that their messages share."""

import site
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class InputError(ValueError):
    """The settings or the data are wrong.

    It is raised before training starts. The command line exits with status 2.
    """


class UndecidedError(InputError):
    """A site waits for a person to approve the run."""


class RunError(RuntimeError):
    """A run stopped before its end.

    Its committed rounds are intact, so it can be resumed. The command line exits with status 1.
    """


class EngineError(RunError):
    """A worker process died or hung, which is no client's fault: a restart may cure it."""


class MachineError(RunError):
    """The disk or the memory failed, so leaving one client out would only hide the cause."""


class LostDeviceError(MachineError):
    """An error has left CUDA unusable in this process, so only a new process can go on."""


class StopRequest(KeyboardInterrupt):
    """`fl-sim stop` was run. Like Ctrl-C it ends a whole sweep, but callers get a RunError."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the sentence that follows "unknown ...": the nearest choice, or else all of them."""
    options = list(choices)
    close = get_close_matches(word.lower(), options, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {listing(options, most=20)}." if options else "It takes none."


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Join names with commas, and count any beyond the first `most`."""
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def with_and(names: Sequence[str]) -> str:
    """Join names as a sentence would: a, b and c."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def describe_exception(error: BaseException) -> str:
    """Return an error's type and text, and the last line of a user's code in its traceback."""
    text = f"{type(error).__name__}: {error}"
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    libraries += [site.getusersitepackages(), sysconfig.get_path("scripts"), str(_PACKAGE)]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if not (frame.filename.startswith("<") or any(map(file.is_relative_to, libraries))):
            return f"{text} ({file.name}, line {frame.lineno}, in {frame.name})"
    return text


def with_article(words: str) -> str:
    return f"an {words}" if words[0].lower() in "aeiou" else f"a {words}"

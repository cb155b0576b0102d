"""Terminal output: the log, the progress bar and plain tables."""

import io
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Escape control characters, since names and errors from other sites could drive a terminal."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = getattr(record, "label", record.levelname.lower())
        prefix = f"{label}: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(super().format(record)).replace("\n", "\n" + " " * len(prefix))


@dataclass(frozen=True)
class Bar:
    """A run's progress, passed as a log record's `bar`. Only a terminal draws it."""

    done: int
    total: int
    replaces_line: bool = True


class _TerminalHandler(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False)
        self._progress: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        bar: Bar | None = getattr(record, "bar", None)
        if record.levelno >= logging.ERROR or (bar and not bar.replaces_line):
            self._end_bar()
        if not (bar and bar.replaces_line):
            self._console.print(self.format(record), soft_wrap=True)
        if bar:
            self._draw(bar, self.format(record) if bar.replaces_line else "starting")

    def close(self) -> None:
        self._end_bar()
        super().close()

    def _draw(self, bar: Bar, text: str) -> None:
        if not self._progress:
            self._progress = Progress(
                BarColumn(20),
                TextColumn("{task.description}", markup=False),
                console=self._console,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._progress.add_task(text, total=bar.total)
            self._progress.start()
        (task,) = self._progress.task_ids
        self._progress.update(task, completed=bar.done, description=text, refresh=True)
        if bar.done >= bar.total:
            self._end_bar()

    def _end_bar(self) -> None:
        if self._progress:
            self._progress.stop()
        self._progress = None


def show_log(stream: TextIO, level: int = logging.INFO) -> None:
    """Send the package's log to a stream. Only programs do this, never the library."""
    draws = stream.isatty() and Console(file=stream).is_interactive
    handler = _TerminalHandler(stream) if draws else logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("fl_sim")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)


def warn(texts: Iterable[str]) -> None:
    for text in texts:
        logging.getLogger("fl_sim").warning("%s", text)


def show_notes(texts: Iterable[str]) -> None:
    """Log notes at the level of warnings, so that a program without a log shows them too."""
    for text in texts:
        logging.getLogger("fl_sim").warning("%s", text, extra={"label": "note"})


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def coverage(scored: int, clients: int) -> str:
    """Return a note for a mean that leaves some clients out, or "" if it has them all."""
    return f"{scored} of {clients} clients" if scored < clients else ""


def aligned(rows: Sequence[Sequence[object]], numbers: bool = True) -> str:
    """Format a plain table. With `numbers`, all columns but the first are right-aligned."""
    table = Table(box=None, show_header=False, pad_edge=False)
    for column in range(len(rows[0])):
        table.add_column(justify="right" if column and numbers else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # Never wrapped to the terminal's width, since programs read these lines too.
    text = io.StringIO()
    console = Console(file=text, width=10**6, color_system=None, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

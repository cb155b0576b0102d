"""What a person sees in a terminal."""

import logging
import re
from collections.abc import Sequence
from typing import Any, TextIO

_MOST_CLIENTS_LISTED = 100


def printable(text: str) -> str:
    """Names and errors can come from other sites, and must not drive the terminal."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda odd: ascii(odd[0])[1:-1], text
    )


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(super().format(record)).replace("\n", "\n" + " " * len(prefix))


def show_log(stream: TextIO, level: int = logging.INFO) -> None:
    """For the programs that own their process. The library never configures logging."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("fl_sim")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def coverage(scored: int, clients: int) -> str:
    """The mark on a mean that leaves clients out, or nothing."""
    return f"{scored} of {clients} clients" if scored < clients else ""


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """A plain table: the first column to the left, and the rest to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            [
                row[0].ljust(widths[0]),
                *(cell.rjust(w) for cell, w in zip(row[1:], widths[1:], strict=True)),
            ]
        )
        for row in cells
    )


def describe_result(summary: dict[str, Any], folder: str) -> str:
    clients = summary["clients"]
    rows = [
        [name, one["n_train"], one["n_test"], percent(one["accuracy"])]
        for name, one in clients.items()
    ]
    lines = (
        [aligned([["client", "train", "test", "accuracy"], *rows])]
        if len(rows) <= _MOST_CLIENTS_LISTED
        else []
    )
    among = coverage(summary["clients_scored"], len(clients))
    lines.append(
        f"mean client accuracy {percent(summary['accuracy_mean'])}% "
        f"(spread {percent(summary['accuracy_std'])}, worst {percent(summary['accuracy_worst'])})"
        + (among and f", over {among}")
    )
    if summary["target_accuracy"] is not None:
        lines.append(f"target accuracy {percent(summary['target_accuracy'])}%")
    return "\n".join([*lines, f"report: {folder}/report.html"])

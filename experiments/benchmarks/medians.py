"""Medians with their spread, in Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import median


def spread(values: Sequence[float], decimals: int) -> str:
    middle, low, high = (f"{pick(values):,.{decimals}f}" for pick in (median, min, max))
    return middle if low == high else f"{middle} ({low}–{high})"


def table(title: str, rows: Iterable[dict[str, str]]) -> str:
    rows = list(rows)
    lines = [list(rows[0]), ["---"] + ["---:"] * (len(rows[0]) - 1), *map(dict.values, rows)]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

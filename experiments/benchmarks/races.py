"""Whole programs take turns on one workload, so that a machine's drift falls on all alike."""

import json
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from subprocess import CalledProcessError

from arithmetic import Operations, count_operations, peak_rate
from contenders import CONTENDERS, Entry
from medians import spread, table
from workloads import Race, prepare


@dataclass(frozen=True)
class Result:
    seconds: float
    round_seconds: float
    """The mean from the end of the first round on, with all that happens between two rounds."""
    outside_seconds: float
    """The whole run, less that many rounds of the mean length."""
    round_operations: float
    peak_megabytes: float
    accuracy: float
    waiting: float | None
    """The percentage of those rounds in which a Ray worker had nothing to do, if there are any."""


def run_entry(contender: str, entry: Entry, operations: Operations) -> Result:
    entry.folder.mkdir(parents=True)
    plan, log = entry.plan, entry.folder / "log.txt"
    try:
        measured = CONTENDERS[contender](entry)
    except CalledProcessError:
        sys.exit(f"{contender} failed. Its log ends:\n{log.read_text()[-3000:]}")
    lines, ends = (entry.out / "metrics.jsonl").read_text().splitlines(), measured.line_seconds
    records = [json.loads(line) for line in lines]
    if len(records) != plan.rounds or any(record.get("left_out") for record in records):
        sys.exit(f"{contender} left work undone. Its log ends:\n{log.read_text()[-3000:]}")
    trained = sum(plan.split_sizes[name].n_train for one in records[1:] for name in one["trained"])
    tested = sum(split_sizes.n_test for split_sizes in plan.split_sizes.values())
    busy = measured.busy_seconds[-2] - measured.busy_seconds[0]  # by the last, they may be gone
    return Result(
        seconds=measured.seconds,
        round_seconds=(each := (ends[-1] - ends[0]) / (plan.rounds - 1)),
        outside_seconds=measured.seconds - each * plan.rounds,
        round_operations=trained * operations.train / (plan.rounds - 1)
        + tested * operations.evaluate,
        peak_megabytes=measured.peak_megabytes,
        accuracy=records[-1]["accuracy_mean"],
        waiting=100 * (1 - busy / (ends[-2] - ends[0])) if busy > 0 else None,
    )


def run_race(
    race: Race, repeats: int, scratch: Path, raw: Path, pfl_python: str | Path, release: Path | None
) -> str:
    """The table. Each result is added to the file `raw` as soon as it is known."""
    entries: dict[str, tuple[Entry, Operations]] = {}
    for label, (contender, settings) in race.entrants.items():
        prepared = prepare(settings | {"cache_dir": str(scratch / "cache")})
        plan, shortcuts = prepared.plan, contender.startswith("fl-sim")
        operations = count_operations(plan.job, prepared.data[plan.job.clients[0]], shortcuts)
        entries[label] = Entry(plan, scratch / "entry", pfl_python, release), operations
    peak = 0.0
    results: dict[str, list[Result]] = {label: [] for label in entries}
    for repeat in range(repeats):
        for label in reversed(entries) if repeat % 2 else entries:
            # One reading can fall in a moment when a shared host is busy.
            peak = max(peak, peak_rate(plan.device, plan.settings.precision))
            result = run_entry(race.entrants[label][0], *entries[label])
            shutil.rmtree(scratch / "entry")
            results[label].append(result)
            line = json.dumps({"race": race.title, "entrant": label, **asdict(result)})
            with raw.open("a") as file:
                print(line, file=file)
            print(line, file=sys.stderr)
    first = next(iter(results.values()))
    rows = [{"": label, **_row(own, first, peak)} for label, own in results.items()]
    return f"{table(race.title, rows)}\nPeak matrix rate: {peak / 1e9:,.0f} GFLOP/s.\n"


def _row(own: list[Result], first: list[Result], peak: float) -> dict[str, str]:
    def column(field: str, decimals: int) -> str:
        return spread([getattr(one, field) for one in own], decimals)

    def gain(field: str) -> str:
        theirs, ours = (median(getattr(one, field) for one in runs) for runs in (first, own))
        return f"{theirs / ours:.2f}×"

    shares = [100 * one.round_operations / one.round_seconds / peak for one in own]
    waiting = [one.waiting for one in own if one.waiting is not None]
    return {
        "Whole run, s": column("seconds", 1),
        "Speed": gain("seconds"),
        "Round, s": column("round_seconds", 2),
        "Speed of a round": gain("round_seconds"),
        "Outside the rounds, s": column("outside_seconds", 1),
        "Peak memory, MB": column("peak_megabytes", 0),
        "Accuracy, %": column("accuracy", 1),
        "Of peak rate, %": spread(shares, 0),
        "Workers wait, %": spread(waiting, 1) if waiting else "",
    }

"""Progress messages: one line for each committed round, with the time left."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from fl_sim.protocol.job import ExampleKind
from fl_sim.protocol.plan import Plan
from fl_sim.runs.plan.transfers import EXAMPLE_MBITS, bytes_per_round, transfer_seconds
from fl_sim.tasks.registry import task_for
from fl_sim.utils.terminal import Bar, coverage

log = logging.getLogger("fl_sim")

OnRound = Callable[[dict[str, Any]], object]
"""A callback that is given each round's line of metrics.jsonl, once the round is committed."""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _describe_images(plan: Plan) -> str:
    """Describe the splits' sizes and the classes. Real sites do not disclose class counts."""
    split_sizes = plan.split_sizes.values()
    counts = Counter[int]()
    for sizes in split_sizes:
        counts.update(sizes.class_counts)
    classes = list(plan.job.classes)
    if counts:
        classes = [f"{name} ({counts[label]:,})" for label, name in enumerate(classes)]
    train = sum(sizes.n_train for sizes in split_sizes)
    val = sum(sizes.n_val for sizes in split_sizes)
    test = sum(sizes.n_test for sizes in split_sizes)
    units = f"{plan.privacy_unit}s by noised counts" if plan.job.sizes else f"{plan.job.examples}s"
    return (
        f"{train:,} training, {val:,} validation and {test:,} test {units}, "
        f"{task_for(plan.settings).describe_outputs(classes)}"
    )


def describe_transfers(plan: Plan) -> str:
    """Say how long a round's transfers take on some links, and which is too slow for the run."""
    down, up = bytes_per_round(plan)
    times = [
        f"{duration(transfer_seconds(down + up, mbits))} at {mbits:g} Mbit/s"
        for mbits in EXAMPLE_MBITS
    ]
    timeout = plan.settings.round_timeout
    slowest = transfer_seconds(down + up, 1) / timeout
    return (
        f"in a round, a site downloads {down / 1e6:.3g} MB and uploads {up / 1e6:.3g} MB, which "
        f"takes {', '.join(times)}. Below {slowest:.2g} Mbit/s, that alone exceeds round-timeout "
        f"({timeout:g} s)."
    )


def describe_patients(count: int | None, kind: ExampleKind) -> str:
    if count is None:
        return f"patients: not named, so each {kind} counts as one"
    return f"patients: {count:,}"


class Progress:
    """Logs a run's progress, and passes each committed round to the callbacks."""

    def __init__(self, plan: Plan, callbacks: Sequence[OnRound] = ()) -> None:
        self._plan = plan
        self._callbacks = callbacks
        self._repeatable = True
        self._seconds_by_phase: dict[str, list[float]] = {}

    def begin(self, committed: int) -> None:
        """Describe the run, which has `committed` rounds already."""
        plan, settings = self._plan, self._plan.settings
        log.info("%s", _describe_images(plan))
        if not settings.federation:  # each site shows its own
            log.info("%s", describe_patients(plan.patients, plan.job.examples))
        elif any(bytes_per_round(plan)):
            log.info("%s", describe_transfers(plan))
        log.info(
            "%s on %s: %d clients, %s, into %s",
            *(settings.method, plan.device, len(plan.split_sizes), settings.model, settings.out),
            extra={"bar": Bar(committed, plan.rounds, replaces_line=False)},
        )

    def show(self, record: dict[str, Any]) -> None:
        """Log a committed round and its warnings, and call the callbacks."""
        committed = record["round"]
        self._seconds_by_phase.setdefault(record["phase"], []).append(record["seconds"])
        log.info("%s", self._round_line(record), extra={"bar": Bar(committed, self._plan.rounds)})
        if self._repeatable and not record.get("repeatable", True):
            self._repeatable = False
            log.warning("a GPU has no repeatable kernel for this model, so last bits will vary.")
        for client, reason in record["left_out"].items():
            log.warning("round %d left out %s: %s", committed, client, reason)
        for client, reason in record.get("out_of_line", {}).items():
            log.warning("round %d counted %s, but %s.", committed, client, reason)
        for callback in self._callbacks:
            callback(deepcopy(record))  # on the inline engine, the original is the checkpoint's

    def _round_line(self, record: dict[str, Any]) -> str:
        plan = self._plan
        width = len(str(plan.rounds))
        parts = [f"round {record['round']:>{width}}/{plan.rounds}"]
        if len(plan.phases) > 1:
            parts.append(plan.phase_at(record["round"])[0].name)
        if record["train_loss"] is not None:
            parts.append(f"loss {record['train_loss']:.3f}")
        parts += [self._score(record), self._time_left(record)]
        return "  ".join(filter(None, parts))

    def _score(self, record: dict[str, Any]) -> str:
        plan = self._plan
        metric = task_for(plan.settings).headline
        if record.get(metric.mean_key) is None:
            return ""
        text = f"{metric.words} {metric.text(record[metric.mean_key])}"
        by_client = record[metric.by_client_key]
        among = coverage(len(by_client), len(plan.split_sizes))
        if among:
            text += f" ({among})"
        if by_client.keys() & plan.sites_with_noised_scores:
            text += ", noised"
        return text

    def _time_left(self, record: dict[str, Any]) -> str:
        """Estimate for this phase only, since another's rounds can take a hundred times as long."""
        phase, round_in_phase = self._plan.phase_at(record["round"])
        recent = self._seconds_by_phase[record["phase"]][-10:]
        left = duration((phase.rounds - round_in_phase) * sum(recent) / len(recent))
        return f"{left} left" if phase is self._plan.phases[-1] else f"{left} left in this phase"

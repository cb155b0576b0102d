"""One line for each committed round, with the time left."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from fl_sim.data.partitions.samples import SPLIT_NAMES
from fl_sim.protocol.plan import Plan
from fl_sim.tasks.registry import task_for
from fl_sim.utils.terminal import Bar, coverage

log = logging.getLogger("fl_sim")

OnRound = Callable[[dict[str, Any]], object]
"""Given a round's line of metrics.jsonl, once it is committed."""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def describe_images(plan: Plan, counted: str) -> str:
    """Real sites keep their classes' counts to themselves."""
    classes, split_sizes = plan.job.classes, plan.split_sizes.values()
    counts = Counter[int]()
    for held in split_sizes:
        counts.update(held.class_counts)
    named = [f"{name} ({counts[at]:,})" if counts else name for at, name in enumerate(classes)]
    train, val, test = (
        sum(getattr(one, f"n_{split}") for one in split_sizes) for split in SPLIT_NAMES
    )
    return (
        f"{train:,} training, {val:,} validation and {test:,} test {counted}, "
        f"{task_for(plan.settings).describe_outputs(named)}"
    )


def describe_patients(count: int | None) -> str:
    if count is None:
        return "patients: not named, so each image counts as one"
    return f"patients: {count:,}"


class Progress:
    def __init__(self, plan: Plan, watchers: Sequence[OnRound] = ()) -> None:
        self._plan, self._watchers = plan, watchers
        self._repeatable = True
        self._seconds: dict[str, list[float]] = {}

    def begin(self, committed: int) -> None:
        plan, settings = self._plan, self._plan.settings
        counted = f"{plan.privacy_unit}s by noised counts" if plan.job.sizes else "images"
        log.info("%s", describe_images(plan, counted))
        if not settings.federation:  # each site shows its own
            log.info("%s", describe_patients(plan.patients))
        log.info(
            "%s on %s: %d clients, %s, into %s",
            *(settings.method, plan.device, len(plan.split_sizes), settings.model, settings.out),
            extra={"bar": Bar(committed, plan.rounds, replaces_line=False)},
        )

    def show(self, record: dict[str, Any]) -> None:
        plan, committed = self._plan, record["round"]
        recent = self._seconds.setdefault(record["phase"], [])
        recent.append(record["seconds"])
        phase, number = plan.phase_at(committed)
        parts = [f"round {committed:>{len(str(plan.rounds))}}/{plan.rounds}"]
        if len(plan.phases) > 1:
            parts.append(phase.name)
        if record["train_loss"] is not None:
            parts.append(f"loss {record['train_loss']:.3f}")
        metric = task_for(plan.settings).headline
        if record.get(metric.mean_key) is not None:
            by_client = record[metric.by_client_key]
            parts.append(f"{metric.words} {metric.text(record[metric.mean_key])}")
            among = coverage(len(by_client), len(plan.split_sizes))
            if among:
                parts[-1] += f" ({among})"
            if by_client.keys() & plan.sites_with_noised_scores:
                parts[-1] += ", noised"
        # Another phase's rounds can take a hundred times as long, so only this one's are estimated.
        left = duration((phase.rounds - number) * sum(recent[-10:]) / len(recent[-10:]))
        parts.append(f"{left} left" + (" in this phase" if phase is not plan.phases[-1] else ""))
        log.info("%s", "  ".join(parts), extra={"bar": Bar(committed, plan.rounds)})
        if self._repeatable and not record.get("repeatable", True):
            self._repeatable = False
            log.warning("a GPU has no repeatable kernel for this model, so last bits will vary.")
        for client, reason in record["left_out"].items():
            log.warning("round %d left out %s: %s", committed, client, reason)
        for client, reason in record.get("out_of_line", {}).items():
            log.warning("round %d counted %s, but %s.", committed, client, reason)
        for watcher in self._watchers:
            watcher(deepcopy(record))  # on the inline engine, the original is the checkpoint's

"""The scores that the server works out from the noised tables of sites with a privacy limit."""

from collections.abc import Sequence
from typing import Any

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import NoisedState, informative
from fl_sim.protocol.evaluation import Evaluation, Scores
from fl_sim.protocol.job import Job
from fl_sim.protocol.privacy import NoisedTables
from fl_sim.tasks.registry import noised_table_names, task_for


def with_scores(evaluation: Evaluation, job: Job) -> Evaluation:
    """Fill in the scores that follow from the noised tables. Bad tables raise a ValueError."""
    task = task_for(job.settings)
    update = {}
    for split, sent in evaluation.noised.items():
        if split not in ("val", "test") or set(sent.tables) != set(noised_table_names(job, split)):
            raise ValueError("it sent the wrong set of noised tables")
        known = headline_values(_received(sent, job), split == "test")
        if known[task.headline.name] is not None:
            update[split] = {metric.name: None for metric in task.metrics} | known
    return evaluation.model_copy(update=update)


def noised_sums(evaluations: dict[str, Evaluation], job: Job, split: str) -> dict[str, NoisedState]:
    return {
        name: _received(evaluation.noised[split], job)
        for name, evaluation in evaluations.items()
        if split in evaluation.noised
    }


def headline_values(sums: NoisedState, is_reported: bool = True) -> Scores:
    """Estimate the task's metrics.

    A report leaves out an AUC that the noise has made meaningless. Choosing a round on validation
    scores needs one, however rough.
    """
    estimates = {metric.name: metric.estimate(sums) for metric in sums.task.reported_metrics}
    if is_reported and AUC.name in estimates:
        estimates[AUC.name] = informative(estimates[AUC.name])
    return {name: _value(estimate) for name, estimate in estimates.items()}


def overall(sums: NoisedState, classes: Sequence[str]) -> dict[str, Any]:
    """Return the scores of `Task.overall`, as far as the noised tables give them."""
    return headline_values(sums) | {"noised": True} | sums.task.overall_by_class(sums, classes)


def _received(sent: NoisedTables, job: Job) -> NoisedState:
    return NoisedState.received(sent, task_for(job.settings).noised_layout(len(job.classes)))


def _value(estimate: Estimate | None) -> float | None:
    return estimate.value if estimate else None

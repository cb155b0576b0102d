"""The scores that the server works out from the noised tables of sites with a privacy limit."""

from collections.abc import Sequence
from typing import Any

from fl_sim.metrics import scores
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import NoisedState, informative
from fl_sim.objectives.bounded_tallies import Layout, table_names
from fl_sim.objectives.registry import objective_for
from fl_sim.protocol.plan import Evaluation, Job, Scores


def with_scores(evaluation: Evaluation, job: Job) -> Evaluation:
    """Fill in the scores that follow from its noised tables. Bad tables raise a ValueError."""
    update = {}
    for split, sent in evaluation.noised.items():
        if split not in ("val", "test") or set(sent.tables) != set(table_names(job, split)):
            raise ValueError("it sent the wrong set of noised tables")
        known = headline_values(NoisedState.received(sent, Layout.of(job)), split == "test")
        if known["accuracy"] is not None:
            update[split] = dict.fromkeys(objective_for(job.settings).score_names) | known
    return evaluation.model_copy(update=update)


def noised_sums(evaluations: dict[str, Evaluation], job: Job, split: str) -> dict[str, NoisedState]:
    return {
        name: NoisedState.received(one.noised[split], Layout.of(job))
        for name, one in evaluations.items()
        if split in one.noised
    }


def headline_values(sums: NoisedState, is_reported: bool = True) -> Scores:
    """A choice on validation scores needs an AUC, however rough. A report does without."""
    estimates = {name: score(sums) for name, score in scores.HEADLINES.items()}
    if is_reported:
        estimates["auc"] = informative(estimates["auc"])
    return {name: _value(one) for name, one in estimates.items()}


def overall(sums: NoisedState, classes: Sequence[str]) -> dict[str, Any]:
    """Give what an objective's `overall` does, as far as these tables have it."""
    result: dict[str, Any] = {"noised": True, "confusion": None, "per_class": None}
    if "confusion" in sums.tables:
        result["confusion"] = sums.table("confusion").tolist()
        result["per_class"] = {
            name: {key: _value(rates[key]) for key in ("sensitivity", "specificity")}
            for name, rates in zip(classes, scores.by_class(sums), strict=True)
        }
    return headline_values(sums) | result


def _value(estimate: Estimate | None) -> float | None:
    return estimate.value if estimate else None

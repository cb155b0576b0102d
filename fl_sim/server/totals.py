"""The clients' sums added up, and the scores over all their images together."""

from dataclasses import replace
from typing import Any

from fl_sim.metrics import noised
from fl_sim.metrics.noised import NoisedState
from fl_sim.metrics.state import SummedState
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import SERVER, Plan
from fl_sim.protocol.sums import Counts, pack_counts, unpack_counts
from fl_sim.server import noised_scores
from fl_sim.server.requests import Responses
from fl_sim.server.state import State
from fl_sim.server.summary_metrics import mean_of_defined, validation_scores
from fl_sim.tasks.registry import task_for

Totals = dict[str, dict[str, str]]


def add_sums(plan: Plan, totals: Totals, responses: Responses) -> tuple[Totals, Responses]:
    """The new totals, and the answers without their large sums. Bad sums fail their client."""
    task = task_for(plan.settings)
    added = {split: unpacked(plan, packed) for split, packed in totals.items()}
    reports, own = (
        dict(responses.reports),
        responses.reports.get(SERVER, ClientResult(client=SERVER)),
    )
    for name, report in responses.succeeded().items():
        if not report.evaluation:
            continue
        try:
            sums = {split: unpacked(plan, one) for split, one in report.evaluation.sums.items()}
            for scores in (report.evaluation.test, report.evaluation.val):
                if scores is not None:
                    task.check_scores(scores)
            evaluation = noised_scores.with_scores(report.evaluation, plan.job)
        except ValueError as error:
            reports[name] = ClientResult(client=name, error=str(error)[:500])
            continue
        # The target is no client, and validation is the server's alone if it has images for it.
        validates = (name == SERVER) == bool(own.evaluation and own.evaluation.val)
        for split in sums.keys() & {*["test"] * (name != SERVER), *["val"] * validates}:
            before = added.get(split, {})
            added[split] = {key: before.get(key, 0) + table for key, table in sums[split].items()}
        test = report.evaluation.sums.get("test", {})
        # More would make a checkpoint grow with the clients, and a simulation has the logits.
        keys = test if plan.settings.federation else task.tables_kept_by_client()
        kept = {"test": {key: test[key] for key in keys}} if test and keys else {}
        if test and plan.settings.federation and plan.has_personal_models:
            kept = report.evaluation.sums  # each site's threshold follows from its own
        evaluation = evaluation.model_copy(update={"sums": kept})
        reports[name] = report.model_copy(update={"evaluation": evaluation})
    packed = {split: pack_counts(added[split]) for split in sorted(added)}
    return packed, replace(responses, reports=reports)


def unpacked(plan: Plan, packed: dict[str, str], whole: bool = True) -> Counts:
    shapes = task_for(plan.settings).table_shapes(len(plan.job.classes))
    if whole and packed.keys() != shapes.keys():
        raise ValueError("it sent the wrong set of sums")
    return unpack_counts(packed, shapes)


def summed_state(plan: Plan, packed: dict[str, str], whole: bool = True) -> SummedState:
    return SummedState(task_for(plan.settings), unpacked(plan, packed, whole))


def summed(state: State, split: str) -> SummedState | NoisedState | None:
    """Add up all the clients' tables of a split. If any has noise, so has the result."""
    packed = state.checkpoint.totals.get(split)
    exact = [summed_state(state.plan, packed)] if packed else []
    with_noise = noised_scores.noised_sums(state.checkpoint.evaluations, state.plan.job, split)
    if with_noise:
        return noised.total([*with_noise.values(), *exact])
    return exact[0] if exact else None


def overall_scores(state: State, split: str) -> dict[str, Any] | None:
    sums, plan = summed(state, split), state.plan
    if isinstance(sums, NoisedState):
        return noised_scores.overall(sums, plan.job.classes)
    return task_for(plan.settings).overall(sums, plan.job.classes) if sums else None


def validation_score(state: State) -> float | None:
    """Compute the score that `select-by` names, over all the images or as the clients' mean."""
    metric = task_for(state.plan.settings).selection_metric(state.plan.settings)
    overall = overall_scores(state, "val") if metric.needs_every_class else None
    if overall:
        return mean_of_defined([overall[metric.name]])
    by_party = validation_scores(state.checkpoint.evaluations)
    return mean_of_defined(scores[metric.name] for scores in by_party)

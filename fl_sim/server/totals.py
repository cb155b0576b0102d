"""Summing the clients' metric states, and the scores over all their images together."""

from dataclasses import replace
from typing import Any

from fl_sim.metrics import noised
from fl_sim.metrics.noised import NoisedState
from fl_sim.metrics.state import SummedState
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import SERVER, Plan
from fl_sim.protocol.sums import Counts, pack_counts, unpack_counts
from fl_sim.server import noised_scores
from fl_sim.server.requests import Responses
from fl_sim.server.site_details import DetailsReader
from fl_sim.server.state import State
from fl_sim.server.summary_metrics import mean_of_defined, validation_scores
from fl_sim.tasks.registry import task_for

Totals = dict[str, dict[str, str]]
"""The packed tables of each split, by name."""


def add_sums(plan: Plan, totals: Totals, responses: Responses) -> tuple[Totals, Responses]:
    """Add each client's metric state to the totals.

    Returns the new totals, and the responses without the tables that need not be kept by client.
    A client whose evaluation is invalid gets a failed result.
    """
    summed_tables = {split: unpacked(plan, packed) for split, packed in totals.items()}
    results = dict(responses.results)
    for name, result in responses.succeeded().items():
        if not result.evaluation:
            continue
        try:
            sums = {split: unpacked(plan, sent) for split, sent in result.evaluation.sums.items()}
            evaluation = _checked(plan, result.evaluation)
            if evaluation.details:  # so that the report does not fail on them later
                states = (
                    {name: summed_state(plan, evaluation.sums["test"])} if "test" in sums else {}
                )
                DetailsReader(plan.job, {name: evaluation}, states).read()
        except ValueError as error:
            results[name] = ClientResult(client=name, error=str(error)[:500])
            continue
        for split in sums.keys() & _pooled_splits(name, responses):
            before = summed_tables.get(split, {})
            summed_tables[split] = {
                key: before.get(key, 0) + table for key, table in sums[split].items()
            }
        evaluation = evaluation.model_copy(update={"sums": _kept_by_client(plan, evaluation)})
        results[name] = result.model_copy(update={"evaluation": evaluation})
    packed = {split: pack_counts(summed_tables[split]) for split in sorted(summed_tables)}
    return packed, replace(responses, results=results)


def _checked(plan: Plan, evaluation: Evaluation) -> Evaluation:
    """Check a client's scores, and fill in those that follow from noised tables."""
    for scores in (evaluation.test, evaluation.val):
        if scores is not None:
            task_for(plan.settings).check_scores(scores)
    return noised_scores.with_scores(evaluation, plan.job)


def _pooled_splits(party: str, responses: Responses) -> set[str]:
    """List the splits of a party that enter the totals.

    The server's test images are the target domain, which is reported apart. If the server has
    validation images, they alone are used for validation.
    """
    server = responses.results.get(SERVER)
    server_validates = bool(server and server.evaluation and server.evaluation.val)
    if party == SERVER:
        return {"val"} if server_validates else set()
    return {"test"} if server_validates else {"test", "val"}


def _kept_by_client(plan: Plan, evaluation: Evaluation) -> Totals:
    """Choose the tables of one client that the checkpoint keeps."""
    test = evaluation.sums.get("test")
    if not test:
        return {}
    if plan.settings.federation:
        # With personal models, each site's threshold follows from its own validation tables.
        return evaluation.sums if plan.has_personal_models else {"test": test}
    # More would make a checkpoint grow with the clients, and a simulation has the logits.
    keys = task_for(plan.settings).per_client_tables()
    return {"test": {key: test[key] for key in keys}} if keys else {}


def unpacked(plan: Plan, packed: dict[str, str], whole: bool = True) -> Counts:
    """Decode a split's tables. With `whole`, a missing one raises a ValueError."""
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
    """Compute a split's scores over the images of all the clients together."""
    plan = state.plan
    sums = summed(state, split)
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

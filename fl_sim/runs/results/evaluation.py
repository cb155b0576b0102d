"""A finished run's evaluation results: predictions in a simulation, and sums from real sites."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_sim import compat
from fl_sim.data.selections import load_selections
from fl_sim.data.subgroups import load_subgroups
from fl_sim.io.tensors import load_transient
from fl_sim.metrics import noised_tables
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.results import EvaluationResults, SiteDetails
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.protocol.evaluation import Scores
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER
from fl_sim.protocol.shared_folder import PREDICTION_PREFIXES, PREDICTIONS, SharedFolder
from fl_sim.runs.folder import RunFolder
from fl_sim.server.noised_scores import noised_sums
from fl_sim.server.site_details import DetailsReader
from fl_sim.server.state import State
from fl_sim.server.totals import summed, summed_state
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.utils.errors import InputError, MachineError

_MAX_LOGITS = 2**26


def has_summed_tables(job: Job) -> bool:
    """Say whether the task has tables that add up. With too many classes, it has none."""
    return bool(task_for(job.settings).table_shapes(len(job.classes)))


def evaluation_results(folder: SharedFolder, reported: State) -> EvaluationResults | None:
    """Gather the results of a run's reported round, or return None if it has no overall ones."""
    plan, classes = reported.plan, reported.plan.job.classes
    if not has_summed_tables(plan.job):
        return None
    overall: MetricState | None = summed(reported, "test")
    if is_noised(overall) and len(classes) > noised_tables.MAX_CLASSES:
        return None
    clients = _test_sums_by_client(reported)
    predictions = client_test_predictions(folder, reported)
    if predictions:
        overall = Predictions.joined(list(predictions.values()))
        clients = dict(predictions)
    if not overall:
        return None
    validation_by_client: dict[str, MetricState] = {}
    for name in clients:
        stored = verified_predictions(folder, reported, name, "val") if predictions else None
        sums = reported.checkpoint.evaluations[name].sums.get("val")
        if stored:
            validation_by_client[name] = stored
        elif sums:
            validation_by_client[name] = summed_state(plan, sums)
    validation = _validation_results(folder, reported)
    target = verified_predictions(folder, reported, SERVER, "test")
    return EvaluationResults(
        classes,
        overall,
        clients,
        validation,
        target,
        validation_by_client,
        plan.has_personal_models,
        options=score_options(plan.job),
        subgroups=load_subgroups(folder.path),
        names_patients=plan.patients is not None,
        sites=site_details(reported),
    )


def site_details(reported: State) -> SiteDetails:
    """Gather what real sites have sent beside their overall sums."""
    plan, evaluations = reported.plan, reported.checkpoint.evaluations
    if not (plan.settings.federation and has_summed_tables(plan.job)):
        return SiteDetails()
    by_site = {name: evaluations[name] for name in plan.split_sizes if name in evaluations}
    return DetailsReader(plan.job, by_site, _test_sums_by_client(reported)).read()


def breakdown_summary(folder: SharedFolder, reported: State) -> tuple[dict[str, Any], list[str]]:
    """Return what `positive` adds to summary.json, and the warnings about it and `subgroups`."""
    job = reported.plan.job
    if not (job.settings.positive or job.settings.subgroups):
        return {}, []
    options, results = score_options(job), evaluation_results(folder, reported)
    if not results:
        return {}, site_details(reported).own_warnings(options)
    state = results.breakdown.everyone.positive
    if not (options.positive and state):
        return {}, results.warnings()
    scores = options.positive.scores(state)
    values = {name: score.value if score else None for name, score in scores.items()}
    return {"positive": {"classes": list(options.positive.names), **values}}, results.warnings()


def read_evaluation_results(folder: RunFolder) -> EvaluationResults | None:
    """Load the results of a completed run, if its folder has a checkpoint."""
    if not folder.checkpoint_file.exists():
        return None
    return evaluation_results(folder, folder.reported_state(folder.read_state()))


def site_results(folder: Path, name: str, job: Job) -> EvaluationResults | None:
    """Load a real site's own results from the folder that it keeps for a run."""
    test = _read_predictions(folder / PREDICTIONS, "test", job)
    val = _read_predictions(folder / PREDICTIONS, "val", job)
    if not (test and has_summed_tables(job)):
        return None
    return EvaluationResults(
        job.classes,
        test,
        {name: test},
        val,
        options=score_options(job),
        subgroups=load_subgroups(folder),
        names_patients=_names_patients(folder, name),
    )


def _names_patients(folder: Path, site: str) -> bool:
    with suppress(InputError, MachineError):  # the decoded images may be gone
        return "group" in load_selections(folder / "split.safetensors")[site]["test"].cache.columns
    return False


def client_test_predictions(folder: SharedFolder, state: State) -> dict[str, Predictions]:
    """Load the predictions behind every client's test scores, or none if any are missing."""
    plan, evaluations = state.plan, state.checkpoint.evaluations
    logits = sum(sizes.n_test for sizes in plan.split_sizes.values()) * len(plan.job.classes)
    if plan.settings.federation or logits > _MAX_LOGITS:
        return {}
    by_client = {}
    for name in plan.split_sizes:
        if name in evaluations and evaluations[name].test:
            predictions = verified_predictions(folder, state, name, "test")
            if not predictions:
                return {}
            by_client[name] = predictions
    return by_client


def verified_predictions(
    folder: SharedFolder, state: State, party: str, split: str
) -> Predictions | None:
    """Load a party's predictions, if they give the recorded scores.

    Otherwise they may be of a round that was never committed.
    """
    recorded = getattr(state.checkpoint.evaluations.get(party), split, None)
    if not recorded:
        return None
    predictions = _read_predictions(folder.predictions_file(party), split, state.plan.job)
    if predictions and _scores_agree(predictions.task.score(predictions), recorded):
        return predictions
    return None


def _read_predictions(file: Path, split: str, job: Job) -> Predictions | None:
    with suppress(MachineError, KeyError):
        prefix = PREDICTION_PREFIXES[split]
        stored = compat.upgrade_predictions(load_transient(file), prefix)
        keys = ("logits", "labels", "indices", "patients")
        logits, labels, indices, patients = (stored[prefix + key].copy() for key in keys)
        return Predictions(task_for(job.settings), logits, labels, indices, patients)
    return None


def _scores_agree(one: Scores, other: Scores) -> bool:
    """Compare with a tolerance, since another processor's logarithms may round differently."""
    return all(math.isclose(one[key] or 0, other.get(key) or 0, abs_tol=1e-9) for key in one)


def _test_sums_by_client(state: State) -> dict[str, MetricState]:
    """Return the exact or noised sums that each real site sent, in the plan's order."""
    plan, evaluations = state.plan, state.checkpoint.evaluations
    sums: dict[str, MetricState] = {}
    if plan.settings.federation:
        for name, evaluation in evaluations.items():
            if name != SERVER and "test" in evaluation.sums:
                sums[name] = summed_state(plan, evaluation.sums["test"])
    sums |= noised_sums(evaluations, plan.job, "test")
    return {name: sums[name] for name in plan.split_sizes if name in sums}


def _validation_results(folder: SharedFolder, state: State) -> MetricState | None:
    """Return the results on the server's validation images, or else on all the clients'."""
    parties = [name for name, evaluation in state.checkpoint.evaluations.items() if evaluation.val]
    if SERVER in parties:
        parties = [SERVER]
    stored = [verified_predictions(folder, state, name, "val") for name in parties]
    if stored and all(stored):
        return Predictions.joined(list(filter(None, stored)))
    sums = summed(state, "val")
    return None if is_noised(sums) else sums

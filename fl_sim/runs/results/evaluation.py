"""A finished run's results on its images: each image's in a simulation, and otherwise sums."""

import math
from contextlib import suppress
from pathlib import Path

from fl_sim.io.tensors import load_transient
from fl_sim.metrics import noised_tables
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import EvaluationResults, MetricState, Predictions
from fl_sim.protocol.evaluation import Scores
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER
from fl_sim.protocol.shared_folder import PREDICTION_PREFIXES, PREDICTIONS, SharedFolder
from fl_sim.runs.folder import RunFolder
from fl_sim.server.noised_scores import noised_sums
from fl_sim.server.state import State
from fl_sim.server.totals import summed, summed_state
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import MachineError

_MOST_LOGITS = 2**26


def read_predictions(file: Path, split: str, job: Job) -> Predictions | None:
    with suppress(MachineError, KeyError):
        stored, prefix = load_transient(file), PREDICTION_PREFIXES[split]
        logits, labels, indices = (stored[prefix + key] for key in ("logits", "labels", "indices"))
        patients = stored.get(f"{prefix}patients", indices)  # release 0.1.0 kept none
        arrays = (one.copy() for one in (logits, labels, indices, patients))
        return Predictions(task_for(job.settings), *arrays)
    return None


def scored_predictions(folder: SharedFolder, state: State) -> dict[str, Predictions]:
    """Those behind every client's test scores, or none at all."""
    plan, scored = state.plan, state.checkpoint.evaluations
    size = sum(held.n_test for held in plan.split_sizes.values()) * len(plan.job.classes)
    if plan.settings.federation or size > _MOST_LOGITS:
        return {}
    names = [name for name in plan.split_sizes if name in scored and scored[name].test]
    found = {name: one for name in names if (one := scored_of(folder, state, name, "test"))}
    return found if len(found) == len(names) else {}


def scored_of(folder: SharedFolder, state: State, party: str, split: str) -> Predictions | None:
    """Only if they give the scores on record: they may be of a round that was never committed."""
    scores = getattr(state.checkpoint.evaluations.get(party), split, None)
    if not scores or not (
        stored := read_predictions(folder.predictions_file(party), split, state.plan.job)
    ):
        return None
    again = stored.task.score(stored)
    return stored if _agree(again, scores) else None


def _agree(one: Scores, other: Scores) -> bool:
    """Another processor's logarithms may differ in their last bits."""
    return all(math.isclose(one[key] or 0, other.get(key) or 0, abs_tol=1e-9) for key in one)


def _validation(folder: SharedFolder, state: State) -> MetricState | None:
    """The server's if it has validation images, and otherwise all the clients'."""
    parties = [name for name, one in state.checkpoint.evaluations.items() if one.val]
    stored = [
        scored_of(folder, state, n, "val") for n in ([SERVER] * (SERVER in parties) or parties)
    ]
    if stored and all(stored):
        return Predictions.joined([one for one in stored if one])
    sums = summed(state, "val")
    return None if is_noised(sums) else sums


def is_tallied(job: Job) -> bool:
    """Say whether the task has tables that add up. With too many classes, it has none."""
    return bool(task_for(job.settings).table_shapes(len(job.classes)))


def results_of(folder: SharedFolder, state: State) -> EvaluationResults | None:
    """`state` is the reported round's."""
    plan, classes = state.plan, state.plan.job.classes
    if not is_tallied(plan.job):
        return None
    overall: MetricState | None = summed(state, "test")
    if is_noised(overall) and len(classes) > noised_tables.MOST_CLASSES:
        return None
    clients: dict[str, MetricState] = {
        name: summed_state(plan, one.sums["test"])
        for name, one in state.checkpoint.evaluations.items()
        if plan.settings.federation and name != SERVER and "test" in one.sums
    }
    clients |= noised_sums(state.checkpoint.evaluations, plan.job, "test")
    clients = {name: clients[name] for name in plan.split_sizes if name in clients}
    if images := scored_predictions(folder, state):
        overall, clients = Predictions.joined(list(images.values())), dict(images)
    if not overall:
        return None
    target = scored_of(folder, state, SERVER, "test")
    own: dict[str, MetricState] = {
        name: one for name in images if (one := scored_of(folder, state, name, "val"))
    }
    for name in clients.keys() - own.keys():
        if packed := state.checkpoint.evaluations[name].sums.get("val"):
            own[name] = summed_state(plan, packed)
    own = {name: own[name] for name in clients if name in own}
    validation = _validation(folder, state)
    return EvaluationResults(
        classes, overall, clients, validation, target, own, plan.has_personal_models
    )


def read_evaluation_results(folder: RunFolder) -> EvaluationResults | None:
    """Of a run that is complete."""
    if not folder.checkpoint_file.exists():
        return None
    return results_of(folder, folder.reported_state(folder.read_state()))


def site_results(folder: Path, name: str, job: Job) -> EvaluationResults | None:
    """From the folder that a site keeps for a run."""
    test, val = (read_predictions(folder / PREDICTIONS, split, job) for split in ("test", "val"))
    return (
        EvaluationResults(job.classes, test, {name: test}, val)
        if test and is_tallied(job)
        else None
    )

"""Personalizing a finished run for a site that took no part in it."""

from pathlib import Path
from typing import Any

from fl_sim.data.selections import ClientData, count
from fl_sim.export.building import add_card, personalized_model, runner_for
from fl_sim.export.from_run import finished_state
from fl_sim.export.results import ExportRequest, ModelResults
from fl_sim.io.files import require_unused, write_json
from fl_sim.io.tensors import Tensors
from fl_sim.metrics.differences import difference
from fl_sim.metrics.state import Predictions
from fl_sim.models.export_format import NEW_SITE, Origin
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER, Plan, RoundInfo
from fl_sim.runs.folder import RunFolder
from fl_sim.settings.fields import LOCAL_DEFAULTS, RawSettings, validate
from fl_sim.settings.ignored import ignored_by_runs
from fl_sim.site.storage import split_site
from fl_sim.tasks.registry import task_for
from fl_sim.training.inference import compare_examples
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.scoring import predictions_of
from fl_sim.utils.errors import InputError, RunError
from fl_sim.utils.terminal import warn

_DEFAULTS = {"rounds": 5, "subset": 1.0, "val_fraction": 0.0, **LOCAL_DEFAULTS}
_NEW_SITE = "new site"


def onboard(run: RunFolder, given: RawSettings) -> dict[str, Any]:
    """Train a new site's model from a run's shared weights, save it, and return a summary."""
    state, warnings = finished_state(run)
    out = Path(given["out"])
    require_unused(out)
    job = _new_site_job(run, state.plan, given)
    data = _new_site_data(job)
    metric = task_for(job.settings).headline
    rounds = _rounds_of_last_phase(run.read_plan(), job.settings.rounds)
    with runner_for(job, state.plan.fingerprints["weights"]) as runner:
        # A method with a part for each client has none for a newcomer, who gets the server's model.
        client = SERVER if runner.phases[rounds[0].phase].route else _NEW_SITE
        try:
            before, predictions_before = _evaluate(runner, SERVER, rounds[0], state.shared, data)
            tensors = _train(runner, client, rounds, state.shared, data)
            after, predictions = _evaluate(runner, client, rounds[-1], tensors, data)
        except FloatingPointError as error:
            raise RunError(f"onboarding failed: {error}.") from error
        change = difference(metric, [predictions], [predictions_before])
        if change and (change.high < 0 if metric.higher_is_better else change.low > 0):
            # It is saved all the same, since test images must choose nothing.
            warnings += (
                f"onboarding made the model worse: {metric.text(before)} before, and "
                f"{metric.text(after)} after, on the site's {len(data['test'])} test images. "
                "Try a lower --lr, or fewer --rounds.",
            )
        finished = state.checkpoint.final
        origin = Origin(run=job.run_id, round=state.round, finished=finished, warnings=warnings)
        stored_size = data["train"].cache.size
        model = personalized_model(runner, client, rounds[-1], tensors, data, stored_size)
        results = ModelResults(count(data), NEW_SITE, predictions)
        add_card(model, origin, results, state.plan.job, ExportRequest())
        model.save(out)
    summary = {
        "method": job.settings.method,
        f"{metric.name}_before": before,
        f"{metric.name}_after": after,
        "n_train": len(data["train"]),
        "n_test": len(data["test"]),
        "warnings": list(warnings),
    }
    write_json(out / "summary.json", summary)
    return summary


def _new_site_job(run: RunFolder, plan: Plan, given: RawSettings) -> Job:
    """Return the run's job with the new site's settings."""
    if plan.settings.scope != "federated":
        raise InputError(
            f"{run.path} has scope = {plan.settings.scope}. A site joins a federated run."
        )
    if given.get("task", plan.settings.task) != plan.settings.task:
        raise InputError(f"{run.path} is {plan.settings.task}, and onboarding cannot change that.")
    kept = {"data_root": plan.settings.data_root}
    if plan.job.examples == "volume":  # or DICOM files would be read as images of their own
        kept["slices"] = str(plan.settings.slices or "all")
    settings = validate(plan.settings.model_dump() | _DEFAULTS | kept | given)
    warn(ignored_by_runs(given, [settings.model_copy(update={"federation": ""})]))
    return plan.job.model_copy(update={"settings": settings})


def _new_site_data(job: Job) -> ClientData:
    settings = job.settings
    data = split_site(job, _NEW_SITE)
    warn(compare_examples(job, data["train"].cache))
    task_for(settings).check_labels(data["train"].cache, job.classes, settings.data, settings)
    if not len(data["test"]):
        raise InputError(f"{settings.data} leaves no test images to measure the result on.")
    return data


def _rounds_of_last_phase(plan: Plan, rounds: int) -> list[RoundInfo]:
    """Number the new site's rounds from the start of the run's last phase."""
    phase = plan.phases[-1]
    first = plan.rounds - phase.rounds + 1
    return [RoundInfo(round=number, phase=phase.name) for number in range(first, first + rounds)]


def _evaluate(
    runner: ModelRunner, client: str, round_info: RoundInfo, tensors: Tensors, data: ClientData
) -> tuple[float, Predictions]:
    """Give the headline score on the test images, and each image's result."""
    runner.weights.load(tensors, tensors)
    logits = runner.predict(client, round_info, data)
    predictions = predictions_of(runner.job, data["test"], logits["test"])
    task = predictions.task
    return task.score(predictions)[task.headline.name] or 0.0, predictions


def _train(
    runner: ModelRunner, client: str, rounds: list[RoundInfo], shared: Tensors, data: ClientData
) -> Tensors:
    """Train as a client whose uploads are ignored. With no private weights, fine-tune them all."""
    tensors = dict(shared)
    private = runner.weights.weight_names("private")
    phase = runner.phases[rounds[0].phase]
    if not phase.trains or (not private and phase.personalize):
        return tensors  # the method personalizes in its own way, which evaluation applies
    kept = private or runner.weights.weight_names("shared")
    for round_info in rounds:
        runner.weights.load(tensors, tensors)
        runner.train(client, round_info, data)
        trained = runner.weights.read(kept)
        tensors = tensors | {name: tensor.copy() for name, tensor in trained.items()}
    return tensors

"""Personalizing a finished run for a site that took no part in it."""

from pathlib import Path
from typing import Any

from fl_sim.data.selections import ClientData, count
from fl_sim.export.description import Origin
from fl_sim.export.exporting import finished_state, personalized, runner_for, with_card
from fl_sim.export.results import Results
from fl_sim.io.files import require_unused, write_json
from fl_sim.io.tensors import Tensors
from fl_sim.metrics.differences import difference
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.plan import SERVER, RoundInfo
from fl_sim.runs.folder import RunFolder
from fl_sim.settings.fields import LOCAL_DEFAULTS, RawSettings, validate
from fl_sim.settings.ignored import ignored_by_runs
from fl_sim.site.storage import split_site
from fl_sim.tasks.registry import task_for
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.scoring import predictions_of
from fl_sim.utils.errors import InputError, RunError
from fl_sim.utils.terminal import warn

_DEFAULTS = {"rounds": 5, "subset": 1.0, "val_fraction": 0.0, **LOCAL_DEFAULTS}
_NEW_SITE = "new site"


def onboard(run: RunFolder, given: RawSettings) -> dict[str, Any]:
    state, warnings = finished_state(run)
    plan, out = state.plan, Path(given["out"])
    require_unused(out)
    if plan.settings.scope != "federated":
        raise InputError(
            f"{run.path} has scope = {plan.settings.scope}. A site joins a federated run."
        )
    if given.get("task", plan.settings.task) != plan.settings.task:
        raise InputError(f"{run.path} is {plan.settings.task}, and onboarding cannot change that.")
    kept = {"data_root": plan.settings.data_root}
    job = plan.job.model_copy(
        update={"settings": validate(plan.settings.model_dump() | _DEFAULTS | kept | given)}
    )
    warn(ignored_by_runs(given, [job.settings.model_copy(update={"federation": ""})]))
    data = split_site(job, _NEW_SITE)
    task = task_for(job.settings)
    metric = task.headline
    task.check_labels(data["train"].cache, job.classes, job.settings.data, job.settings)
    if not len(data["test"]):
        raise InputError(f"{job.settings.data} leaves no test images to measure the result on.")
    last, shared = run.read_plan().phases[-1], state.shared
    before_last = run.read_plan().rounds - last.rounds
    turns = [
        RoundInfo(round=before_last + n, phase=last.name) for n in range(1, job.settings.rounds + 1)
    ]
    with runner_for(job, plan.fingerprints["weights"]) as runner:
        # A method with a part for each client has none for a newcomer, who gets the server's model.
        client = SERVER if runner.phases[last.name].route else _NEW_SITE
        try:
            before, tested_before = _scored(runner, SERVER, turns[0], shared, data)
            tensors = _train(runner, client, turns, shared, data)
            after, tested = _scored(runner, client, turns[-1], tensors, data)
        except FloatingPointError as error:
            raise RunError(f"onboarding failed: {error}.") from error
        gain = difference(metric, [tested], [tested_before])
        if gain and (gain.high < 0 if metric.higher_is_better else gain.low > 0):
            # It is saved all the same, since test images must choose nothing.
            warnings += (
                f"onboarding made the model worse: {metric.text(before)} before, and "
                f"{metric.text(after)} after, on the site's {len(data['test'])} test images. "
                "Try a lower --lr, or fewer --rounds.",
            )
        finished = state.checkpoint.final
        origin = Origin(run=job.run_id, round=state.round, finished=finished, warnings=warnings)
        size = data["train"].cache.size
        model = personalized(runner, client, turns[-1], tensors, data, size)
        results = Results(count(data), "The new site", tested)
        with_card(model, origin, results, plan.job).save(out)
    counts = {"n_train": len(data["train"]), "n_test": len(data["test"])}
    summary = {
        "method": job.settings.method,
        f"{metric.name}_before": before,
        f"{metric.name}_after": after,
        **counts,
        "warnings": list(warnings),
    }
    write_json(out / "summary.json", summary)
    return summary


def _scored(
    runner: ModelRunner, client: str, round_info: RoundInfo, tensors: Tensors, data: ClientData
) -> tuple[float, Predictions]:
    """Give the headline score on the test images, and each image's result."""
    runner.weights.load(tensors, tensors)
    logits = runner.predict(client, round_info, data)
    predictions = predictions_of(runner.job, data["test"], logits["test"])
    task = predictions.task
    return task.score(predictions)[task.headline.name] or 0.0, predictions


def _train(
    runner: ModelRunner, client: str, turns: list[RoundInfo], shared: Tensors, data: ClientData
) -> Tensors:
    """As a client whose uploads are ignored. With nothing private, the site fine-tunes."""
    tensors, kept = dict(shared), runner.weights.weight_names("private")
    phase = runner.phases[turns[0].phase]
    if not phase.trains or (not kept and phase.personalize):
        return tensors  # the method has its own way, which evaluation applies
    for round_info in turns:
        runner.weights.load(tensors, tensors)
        runner.train(client, round_info, data)
        tensors = tensors | {
            name: t.copy()
            for name, t in runner.weights.read(
                kept or runner.weights.weight_names("shared")
            ).items()
        }
    return tensors

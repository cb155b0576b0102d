"""Exporting a model from a run folder: a client's own, or the shared one."""

from dataclasses import replace

from fl_sim.data.selections import (
    ClientData,
    Selection,
    fingerprint,
    for_evaluation,
    load_selections,
)
from fl_sim.export.building import add_card, personalized_model, runner_for
from fl_sim.export.results import ExportRequest, ModelResults
from fl_sim.export.scoring import verified_results
from fl_sim.export.standalone import ExportedModel
from fl_sim.metrics.state import MetricState
from fl_sim.models.export_format import Origin
from fl_sim.protocol.plan import SERVER, Plan, SplitSizes
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.index import remember_run
from fl_sim.runs.plan.splitting import split_data
from fl_sim.runs.results.evaluation import (
    breakdown_summary,
    evaluation_results,
    verified_predictions,
)
from fl_sim.runs.results.summary import load_summary
from fl_sim.runs.results.warnings import task_warnings, warnings_about
from fl_sim.server.state import State
from fl_sim.utils.errors import InputError, suggestion


def run_model(folder: RunFolder, client: str | None, request: ExportRequest) -> ExportedModel:
    """Export the model that a client was scored with, or the shared model if `client` is None."""
    state, warnings = finished_state(folder)
    owner = _model_owner(folder, state.plan, client)
    if owner == SERVER and state.plan.settings.target:
        warnings = _qualified(warnings, folder, state, "on the domains that trained it")
    if request.changes:
        warnings = _qualified(warnings, folder, state, f"without its {request.changes}")
    plan = state.plan.model_copy(update={"job": request.applied_to(state.plan.job)})
    state = replace(state, plan=plan)
    tensors = folder.tensors_of(state, owner)
    round_info = plan.round_info(state.round)
    origin = Origin(
        run=plan.job.run_id, round=round_info.round, finished=round_info.final, warnings=warnings
    )
    with runner_for(plan.job, plan.fingerprints["weights"]) as runner:
        personalizes = bool(runner.phases[round_info.phase].personalize)
        is_pooled = plan.settings.scope == "pooled"
        is_fine_tuned = personalizes and (owner != SERVER or is_pooled)
        data = for_evaluation(load_selections(folder.split_file), owner)
        if is_fine_tuned and not data["train"].cache.is_whole():
            data = _decode_again(plan, owner)
        model = personalized_model(runner, owner, round_info, tensors, data, plan.stored_size)
        if owner == SERVER:
            stored = _shared_results(folder, state, was_scored=not personalizes or is_pooled)
        else:
            stored = _client_results(folder, state, owner)
        images = _evaluation_images(folder, plan, owner)
        results = verified_results(model, runner, stored, images, bool(request.changes))
        # Fine-tuning adds no noise, so the run's guarantee does not cover its result.
        privacy_unit = "" if is_fine_tuned else plan.privacy_unit
        add_card(model, origin, results, plan.job, request, privacy_unit)
    remember_run(plan.job.run_id, folder.path)
    return model


def _qualified(
    warnings: tuple[str, ...], folder: RunFolder, state: State, condition: str
) -> tuple[str, ...]:
    """Say when a run's warnings about predictions hold, where the card describes other ones."""
    about_predictions = (*task_warnings(state), *breakdown_summary(folder, state)[1])
    return tuple(
        f"{condition}, {text}" if text.endswith(about_predictions) else text for text in warnings
    )


def finished_state(folder: RunFolder) -> tuple[State, tuple[str, ...]]:
    """Return the state that a run reports, and the warnings about its result."""
    summary = load_summary(folder)
    if summary.get("status") == "completed":
        return folder.reported_state(folder.read_state()), tuple(summary["warnings"])
    if not folder.read_metrics():
        raise InputError(
            f"{folder.path} holds no committed round, so run it again. A ServerApp of your own "
            "committed none under release 0.1.0."
        )
    if not folder.read_plan().own_loop:
        raise InputError(f"{folder.path} has not finished. Run its command again to resume it.")
    # A user's own loop does not tell a strategy that it has ended early.
    state = folder.read_state()
    warning = f"this is round {state.round} of the {state.plan.rounds} that were planned"
    if summary.get("error"):
        warning += f", and then the run failed: {summary['error']}"
    else:
        warning += "."
    return state, (warning, *warnings_about(state, folder.read_metrics()))


def _model_owner(folder: RunFolder, plan: Plan, client: str | None) -> str:
    """Check the name that was asked for. The shared model, and the target's, is the server's."""
    if client is None or (client == plan.settings.target and client not in plan.split_sizes):
        if plan.has_personal_models:
            raise InputError(
                f"each client of {plan.settings.method} has its own model: give --client. "
                f"{suggestion('', plan.split_sizes)}"
            )
        return SERVER
    if client not in plan.split_sizes:
        raise InputError(
            f"{folder.path} has no client '{client}'. {suggestion(client, plan.split_sizes)}"
        )
    if plan.settings.federation:
        raise InputError(f"the model of '{client}' is on that site. Run `fl-sim export KIT` there.")
    return client


def _decode_again(plan: Plan, owner: str) -> ClientData:
    """Decode images that have left the cache, and check that they are still the run's."""
    split = split_data(plan.settings)
    clients = plan.split_sizes if plan.settings.scope == "pooled" else [owner]
    for client in clients:
        if fingerprint(split.clients.get(client, {})) != plan.fingerprints[f"images of {client}"]:
            raise InputError(
                f"{plan.settings.method} fine-tunes on the client's images, "
                f"and {plan.settings.data} has changed."
            )
    return for_evaluation(split.parties(), owner)


def _client_results(folder: RunFolder, state: State, client: str) -> ModelResults:
    test = verified_predictions(folder, state, client, "test")
    validation = verified_predictions(folder, state, client, "val")
    return ModelResults(state.plan.split_sizes[client], client, test, validation)


def _shared_results(folder: RunFolder, state: State, was_scored: bool) -> ModelResults:
    """Return what the run recorded of the shared model.

    `was_scored` is false if each client changed that model before scoring it.
    """
    plan = state.plan
    images = SplitSizes(
        n_train=sum(sizes.n_train for sizes in plan.split_sizes.values()),
        n_val=sum(sizes.n_val for sizes in plan.split_sizes.values()),
        n_test=sum(sizes.n_test for sizes in plan.split_sizes.values()),
    )
    evaluation = evaluation_results(folder, state) if was_scored else None
    validation = evaluation.validation if evaluation else None
    test: MetricState | None = None
    positive_test = None
    if plan.server.n_test:
        scored_on = f"{plan.settings.target}, an unseen domain"
        test = verified_predictions(folder, state, SERVER, "test")
    else:
        scored_on = "All the clients"
        # In a phase on the server, the clients score their own experts and not this model.
        if evaluation and not plan.phase_at(state.round)[0].on_server:
            test = evaluation.overall
            total = evaluation.sites.total
            positive_test = total.everyone.positive if total else None
    return ModelResults(
        images,
        scored_on,
        test,
        validation,
        noised_sizes=bool(plan.job.sizes),
        positive_test=positive_test,
        positive_validation=evaluation.positive_validation() if evaluation else None,
    )


def _evaluation_images(folder: RunFolder, plan: Plan, owner: str) -> dict[str, list[Selection]]:
    """List by split the images that a model is scored on, as far as this machine holds them."""
    by_party = load_selections(folder.split_file)
    if owner != SERVER:
        return {split: [by_party[owner][split]] for split in ("val", "test")}
    images = {}
    for split in ("val", "test"):
        parties = [SERVER] if len(by_party[SERVER].get(split, ())) else plan.split_sizes
        images[split] = [by_party[name][split] for name in parties if name in by_party]
    return images

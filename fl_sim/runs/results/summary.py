"""A run's outputs, summary.json and shared.safetensors.

Both are derived from the checkpoint. One that is damaged or outdated is written again whole.
"""

import logging
from contextlib import suppress
from typing import Any

from fl_sim import compat
from fl_sim.io.locks import exclusive
from fl_sim.io.tensors import load_tensors, load_transient, save_tensors
from fl_sim.metrics.metric import LOSS
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.plan import Plan
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import breakdown_summary, client_test_predictions
from fl_sim.runs.results.warnings import warnings_about
from fl_sim.server.state import State
from fl_sim.server.stopping import is_concluded
from fl_sim.server.summary_metrics import mean_of_defined, summary_metrics, target_score
from fl_sim.server.totals import overall_scores, validation_score
from fl_sim.tasks.registry import task_for
from fl_sim.tasks.task import Task
from fl_sim.utils.errors import InputError, MachineError

log = logging.getLogger("fl_sim")


def write_results(folder: RunFolder, state: State) -> None:
    """Write the outputs of a run that has had its final evaluation."""
    reported = folder.reported_state(state)
    save_tensors(folder.shared_file, reported.shared)
    folder.write_summary(_completed_summary(folder, state, reported))


def load_summary(folder: RunFolder) -> dict[str, Any]:
    """Return a run's summary in the current format. It writes only if an output is damaged."""
    plan = folder.read_plan()
    summary = folder.read_summary()
    if folder.checkpoint_file.exists() and not _outputs_are_intact(folder, plan, summary):
        # The lock fails if the run is in progress, or if its folder is read-only.
        with suppress(InputError), exclusive(folder.path):
            rebuild_outputs(folder)
        summary = folder.read_summary()

    def find_warnings(scored_clients: list[str]) -> list[str]:
        state = State(plan, {}).with_checkpoint(
            evaluations=dict.fromkeys(scored_clients, Evaluation())
        )
        return warnings_about(state, folder.read_metrics())

    return compat.upgrade_summary(summary, find_warnings)


def rebuild_outputs(folder: RunFolder) -> None:
    """Write any damaged or outdated output again from the checkpoint. The caller holds the lock."""
    state = folder.read_state()
    folder.repair_metrics(state.checkpoint)
    stored = folder.read_summary()
    if not is_concluded(state):
        if not stored:
            folder.write_summary(unfinished_summary(state.plan, folder, "interrupted"))
        return
    if stored and stored["status"] != "completed":  # resuming the run will write the outputs
        return
    reported = folder.reported_state(state)
    if not _has_shared_file(folder, state.plan):
        log.warning("%s is damaged; rebuilding it from the checkpoint.", folder.shared_file)
        save_tensors(folder.shared_file, reported.shared)
    if not stored:
        log.warning("%s is damaged; rebuilding it from the checkpoint.", folder.summary_file)
    summary = _completed_summary(folder, state, reported)
    if summary.keys() - stored.keys():
        folder.write_summary(summary)


def _outputs_are_intact(folder: RunFolder, plan: Plan, summary: dict[str, Any]) -> bool:
    if not summary:
        return False
    metrics = folder.metrics_file.read_bytes() if folder.metrics_file.exists() else b""
    valid_lines = len(folder.read_metrics())
    if valid_lines != len(metrics.splitlines()):
        return False
    if summary["status"] != "completed":
        return True
    return valid_lines == summary["rounds"] and _has_shared_file(folder, plan)


def _has_shared_file(folder: RunFolder, plan: Plan) -> bool:
    # A user's ServerApp may have saved its own, which has no checksum.
    load = load_transient if plan.own_loop else load_tensors
    with suppress(MachineError):
        load(folder.shared_file)
        return True
    return False


def unfinished_summary(
    plan: Plan, folder: RunFolder, status: str, error: str = ""
) -> dict[str, Any]:
    """Make the summary of a run that is running, was interrupted or has failed."""
    summary = {
        "status": status,
        "method": plan.settings.method,
        "rounds": len(folder.read_metrics()),
    }
    if error:
        summary["error"] = error
    return summary


def _completed_summary(folder: RunFolder, last: State, reported: State) -> dict[str, Any]:
    plan = last.plan
    records = folder.read_metrics()
    evaluations = reported.checkpoint.evaluations
    task = task_for(plan.settings)
    headline = task.headline
    clients = {
        name: _client_scores(evaluations.get(name, Evaluation()), task)
        | sizes.model_dump(exclude={"class_counts", "n_patients"})
        for name, sizes in plan.split_sizes.items()
    }
    costs = {
        key: sum(record[key] for record in records) for key in ("bytes_up", "bytes_down", "seconds")
    }
    costs["bytes_down_training"] = sum(compat.training_bytes_down(one, plan) for one in records)
    if last.checkpoint.result:  # a final evaluation that belongs to no round
        costs["bytes_down"] += last.checkpoint.result.bytes_down
    positive, gap_warnings = breakdown_summary(folder, reported)
    return {
        "status": "completed",
        "method": plan.settings.method,
        "rounds": last.round,
        "reported_round": reported.round,
        "stopped_early": last.round < plan.rounds,
        "warnings": warnings_about(reported, records) + gap_warnings,
        **positive,
        "overall": _overall(folder, reported),
        "privacy": _privacy(plan),
        **summary_metrics(headline, evaluations),
        "clients_scored": sum(client[headline.name] is not None for client in clients.values()),
        **_other_means(plan, task, clients),
        "val_score": validation_score(reported),
        headline.target_key: target_score(headline, evaluations),
        "clients": clients,
        **costs,
        **_logged(records, reported),
        "left_out": [
            {"round": record["round"], "client": client, "reason": reason}
            for record in records
            for client, reason in record["left_out"].items()
        ],
    }


def _logged(records: list[dict[str, Any]], reported: State) -> dict[str, Any]:
    """Give the last value that the method logged under each name, up to the reported round."""
    logged: dict[str, float] = {}
    for record in records[: reported.round]:
        logged |= record.get("logged", {})
    return {"logged": dict(sorted(logged.items()))} if logged else {}


def _privacy(plan: Plan) -> dict[str, Any] | None:
    if not plan.budgets:
        return None
    return {
        "unit": plan.privacy_unit,
        "epsilon": max(budget.epsilon for budget in plan.budgets.values()),
        "delta": plan.settings.delta,
        "clients": {name: budget.model_dump(mode="json") for name, budget in plan.budgets.items()},
        "noised_sizes": list(plan.job.sizes),
        "noised_scores": plan.sites_with_noised_scores,
    }


def _other_means(plan: Plan, task: Task, clients: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Average each metric but the headline and the loss over the clients."""
    means = {}
    for metric in task.metrics[1:]:
        if metric is LOSS:
            continue
        # A site with a privacy limit sends only the reported metrics.
        is_partial = plan.sites_with_noised_scores and metric not in task.reported_metrics
        scores = [] if is_partial else [client[metric.name] for client in clients.values()]
        means[metric.mean_key] = mean_of_defined(scores)
    return means


def _overall(folder: RunFolder, state: State) -> dict[str, Any] | None:
    """Score all the test images together, from logits if they exist and else from histograms."""
    scores = overall_scores(state, "test")
    by_client = client_test_predictions(folder, state) if scores else {}
    if not by_client:
        return scores
    predictions = Predictions.joined(list(by_client.values()))
    return predictions.task.overall(predictions, state.plan.job.classes)


def _client_scores(evaluation: Evaluation, task: Task) -> dict[str, float | None]:
    test, val = evaluation.test or {}, evaluation.val or {}
    scores = {metric.name: test.get(metric.name) for metric in task.metrics}
    return scores | {task.headline.val_key: val.get(task.headline.name)}

"""A run's results: summary.json and shared.safetensors, which both follow from the checkpoint."""

import logging
from contextlib import suppress
from typing import Any

from fl_sim.io.locks import exclusive
from fl_sim.io.tensors import load_tensors, load_transient, save_tensors
from fl_sim.metrics.metric import LOSS
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.plan import Plan
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import scored_predictions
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
    save_tensors(folder.shared_file, (reported := folder.reported_state(state)).shared)
    folder.write_summary(completed(folder, state, reported))


def mend(folder: RunFolder) -> None:
    """Rebuild from the checkpoint whatever is damaged. The caller holds the folder's lock."""
    state = folder.read_state()
    folder.repair_metrics(state.checkpoint)
    stored = folder.read_summary()
    if not is_concluded(state):
        if not stored:
            folder.write_summary(unfinished(state.plan, folder, "interrupted"))
    elif stored.get("status", "completed") == "completed":
        reported = folder.reported_state(state)
        if not _has_shared_file(folder, state.plan):
            log.warning("%s is damaged; rebuilding it from the checkpoint.", folder.shared_file)
            save_tensors(folder.shared_file, reported.shared)
        if not stored:
            log.warning("%s is damaged; rebuilding it from the checkpoint.", folder.summary_file)
        if (summary := completed(folder, state, reported)).keys() - stored.keys():
            folder.write_summary(summary | stored)


def sound_summary(folder: RunFolder) -> dict[str, Any]:
    """For those who only read a run. The folder is written to only if it is damaged."""
    plan, summary = folder.read_plan(), folder.read_summary()
    done = summary.get("status") == "completed"
    if folder.checkpoint_file.exists() and not (summary and _is_whole(folder, plan, summary)):
        with suppress(InputError), exclusive(folder.path):  # else it is running, or read-only
            mend(folder)
        summary = folder.read_summary()
    if done and "warnings" not in summary:  # release 0.1.0 wrote none
        scored = [name for name, one in summary["clients"].items() if one["accuracy"] is not None]
        state = State(plan, {}).with_checkpoint(evaluations=dict.fromkeys(scored, Evaluation()))
        return summary | {
            "warnings": warnings_about(state, folder.read_metrics()),
            "clients_scored": len(scored),
            "val_score": summary["val_accuracy"],
            "overall": None,
            "privacy": None,
            "reported_round": summary["rounds"],
        }
    return summary


def _is_whole(folder: RunFolder, plan: Plan, summary: dict[str, Any]) -> bool:
    lines = folder.metrics_file.read_bytes() if folder.metrics_file.exists() else b""
    records = len(folder.read_metrics())
    if records != len(lines.splitlines()):
        return False
    done = summary["status"] == "completed"
    return not done or (records == summary["rounds"] and _has_shared_file(folder, plan))


def _has_shared_file(folder: RunFolder, plan: Plan) -> bool:
    with suppress(MachineError):
        # A user's ServerApp may have saved its own, which has no checksum.
        (load_transient if plan.own_loop else load_tensors)(folder.shared_file)
        return True
    return False


def unfinished(plan: Plan, folder: RunFolder, status: str, error: str = "") -> dict[str, Any]:
    summary = {
        "status": status,
        "method": plan.settings.method,
        "rounds": len(folder.read_metrics()),
    }
    return summary | ({"error": error} if error else {})


def completed(folder: RunFolder, state: State, reported: State) -> dict[str, Any]:
    records, scores = folder.read_metrics(), _overall(folder, reported)
    plan, checkpoint, result = state.plan, reported.checkpoint, state.checkpoint.result
    task = task_for(plan.settings)
    headline = task.headline
    clients = {
        name: _client_scores(checkpoint.evaluations.get(name, Evaluation()), task)
        | held.model_dump(exclude={"class_counts", "n_patients"})
        for name, held in plan.split_sizes.items()
    }
    return {
        "status": "completed",
        "method": plan.settings.method,
        "rounds": state.round,
        "reported_round": reported.round,
        "stopped_early": state.round < plan.rounds,
        "warnings": warnings_about(reported, records),
        "overall": scores,
        "privacy": _privacy(plan),
        **summary_metrics(headline, checkpoint.evaluations),
        "clients_scored": sum(one[headline.name] is not None for one in clients.values()),
        **_other_means(plan, task, clients),
        "val_score": validation_score(reported),
        headline.target_key: target_score(headline, checkpoint.evaluations),
        "clients": clients,
        **{
            key: sum(record[key] for record in records) + getattr(result, key, 0)
            for key in ("bytes_up", "bytes_down", "seconds")
        },
        "left_out": [
            {"round": record["round"], "client": client, "reason": reason}
            for record in records
            for client, reason in record["left_out"].items()
        ],
    }


def _privacy(plan: Plan) -> dict[str, Any] | None:
    if not plan.budgets:
        return None
    return {
        "unit": plan.privacy_unit,
        "epsilon": max(one.epsilon for one in plan.budgets.values()),
        "delta": plan.settings.delta,
        "clients": {name: one.model_dump(mode="json") for name, one in plan.budgets.items()},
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
        scores = [] if is_partial else [one[metric.name] for one in clients.values()]
        means[metric.mean_key] = mean_of_defined(scores)
    return means


def _overall(folder: RunFolder, state: State) -> dict[str, Any] | None:
    """Score all the test images together. A simulation has their logits, which beat histograms."""
    scores = overall_scores(state, "test")
    by_client = scored_predictions(folder, state) if scores else {}
    if not by_client:
        return scores
    whole = Predictions.joined(list(by_client.values()))
    return whole.task.overall(whole, state.plan.job.classes)


def _client_scores(evaluation: Evaluation, task: Task) -> dict[str, float | None]:
    test, val = evaluation.test or {}, evaluation.val or {}
    scores = {metric.name: test.get(metric.name) for metric in task.metrics}
    return scores | {task.headline.val_key: val.get(task.headline.name)}

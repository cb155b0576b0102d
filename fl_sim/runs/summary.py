"""summary.json, and the accuracy figures that it shares with metrics.jsonl."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fl_sim.plan import SERVER, Evaluation, Plan, Scores
from fl_sim.runs.folder import Checkpoint, RunFolder

MEDICAL_METRICS = ("balanced_accuracy", "macro_f1", "auc")


def mean_of_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def accuracy_figures(evaluations: dict[str, Evaluation]) -> dict[str, Any]:
    """Each client counts once, however many images it has."""
    clients = {name: one for name, one in sorted(evaluations.items()) if name != SERVER}
    tested = [one.test.accuracy for one in clients.values() if one.test]
    on_server = evaluations.get(SERVER, Evaluation()).val
    validated = [on_server] if on_server else [one.val for one in clients.values() if one.val]
    return {
        "accuracy_mean": mean_of_defined(tested),
        "accuracy_std": float(np.std(tested)) if tested else None,
        "accuracy_worst": min(tested, default=None),
        "val_accuracy": mean_of_defined(scores.accuracy for scores in validated),
    }


def unfinished(plan: Plan, folder: RunFolder, status: str, error: str = "") -> dict[str, Any]:
    summary = {
        "status": status,
        "method": plan.settings.method,
        "rounds": len(folder.read_metrics()),
    }
    return summary | ({"error": error} if error else {})


def completed(plan: Plan, checkpoint: Checkpoint, records: list[dict[str, Any]]) -> dict[str, Any]:
    target = checkpoint.evaluations.get(SERVER, Evaluation()).test
    clients = {
        name: _client_figures(checkpoint.evaluations.get(name, Evaluation()))
        | held.model_dump(exclude={"class_counts"})
        for name, held in plan.holdings.items()
    }
    return {
        "status": "completed",
        "method": plan.settings.method,
        "rounds": checkpoint.round,
        **accuracy_figures(checkpoint.evaluations),
        **{
            f"{key}_mean": mean_of_defined(one[key] for one in clients.values())
            for key in MEDICAL_METRICS
        },
        "target_accuracy": target.accuracy if target else None,
        "clients": clients,
        **{
            key: sum(record[key] for record in records)
            for key in ("bytes_up", "bytes_down", "seconds")
        },
        "left_out": [
            {"round": record["round"], "client": client, "reason": reason}
            for record in records
            for client, reason in record["left_out"].items()
        ],
    }


def _client_figures(evaluation: Evaluation) -> dict[str, float | None]:
    figures = (
        evaluation.test.model_dump() if evaluation.test else dict.fromkeys(Scores.model_fields)
    )
    return figures | {"val_accuracy": evaluation.val.accuracy if evaluation.val else None}

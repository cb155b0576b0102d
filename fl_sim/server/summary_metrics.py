"""The scores that stand for a whole round, in metrics.jsonl and in summary.json."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fl_sim.protocol.plan import SERVER, Evaluation, Scores


def mean_of_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def validation_scores(evaluations: dict[str, Evaluation]) -> list[Scores]:
    """The server's if it has validation images, and otherwise each client's."""
    if own := evaluations.get(SERVER, Evaluation()).val:
        return [own]
    return [one.val for _, one in sorted(evaluations.items()) if one.val]


def summary_metrics(evaluations: dict[str, Evaluation]) -> dict[str, Any]:
    """Each client counts once, however many images it has."""
    clients = {name: one for name, one in sorted(evaluations.items()) if name != SERVER}
    tested = [one.test["accuracy"] or 0.0 for one in clients.values() if one.test]
    return {
        "accuracy_mean": mean_of_defined(tested),
        "accuracy_std": float(np.std(tested)) if tested else None,
        "accuracy_worst": min(tested, default=None),
        "val_accuracy": mean_of_defined(
            scores["accuracy"] for scores in validation_scores(evaluations)
        ),
    }

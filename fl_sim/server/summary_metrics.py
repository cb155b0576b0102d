"""The scores that stand for a whole round, in metrics.jsonl and in summary.json."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fl_sim.metrics.metric import Metric
from fl_sim.protocol.evaluation import Evaluation, Scores
from fl_sim.protocol.plan import SERVER


def mean_of_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def validation_scores(evaluations: dict[str, Evaluation]) -> list[Scores]:
    """Return the server's validation scores if it has any, and otherwise each client's."""
    server_scores = evaluations.get(SERVER, Evaluation()).val
    if server_scores:
        return [server_scores]
    return [evaluation.val for _, evaluation in sorted(evaluations.items()) if evaluation.val]


def client_scores(metric: Metric, evaluations: dict[str, Evaluation]) -> dict[str, float]:
    """Return the test score of each client that has one."""
    scores = {
        name: evaluation.test[metric.name]
        for name, evaluation in evaluations.items()
        if evaluation.test and name != SERVER
    }
    return {name: score for name, score in scores.items() if score is not None}


def target_score(metric: Metric, evaluations: dict[str, Evaluation]) -> float | None:
    """Return the score on the unseen domain, whose test images the server holds."""
    test = evaluations.get(SERVER, Evaluation()).test
    return test[metric.name] if test else None


def summary_metrics(metric: Metric, evaluations: dict[str, Evaluation]) -> dict[str, Any]:
    """Summarize a metric over the clients. Each counts once, however many images it has."""
    scores = [score for _, score in sorted(client_scores(metric, evaluations).items())]
    worst = min if metric.higher_is_better else max
    val_scores = [party[metric.name] for party in validation_scores(evaluations)]
    return {
        metric.mean_key: mean_of_defined(scores),
        metric.std_key: float(np.std(scores)) if scores else None,
        metric.worst_key: worst(scores, default=None),
        metric.val_key: mean_of_defined(val_scores),
    }

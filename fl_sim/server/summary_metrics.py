"""The scores that stand for a whole round, in metrics.jsonl and in summary.json."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fl_sim.metrics.metric import Metric
from fl_sim.protocol.plan import SERVER, Evaluation, Scores


def mean_of_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def validation_scores(evaluations: dict[str, Evaluation]) -> list[Scores]:
    """The server's if it has validation images, and otherwise each client's."""
    if own := evaluations.get(SERVER, Evaluation()).val:
        return [own]
    return [one.val for _, one in sorted(evaluations.items()) if one.val]


def client_scores(metric: Metric, evaluations: dict[str, Evaluation]) -> dict[str, float]:
    """Give the test score of each client that has one."""
    return {
        name: evaluation.test[metric.name] or 0.0
        for name, evaluation in evaluations.items()
        if evaluation.test and name != SERVER
    }


def target_score(metric: Metric, evaluations: dict[str, Evaluation]) -> float | None:
    """Give the score on the unseen domain, whose test images the server holds."""
    test = evaluations.get(SERVER, Evaluation()).test
    return test[metric.name] if test else None


def summary_metrics(metric: Metric, evaluations: dict[str, Evaluation]) -> dict[str, Any]:
    """Summarize a metric over the clients. Each counts once, however many images it has."""
    scores = [score for _, score in sorted(client_scores(metric, evaluations).items())]
    worst = min if metric.higher_is_better else max
    return {
        metric.mean_key: mean_of_defined(scores),
        metric.std_key: float(np.std(scores)) if scores else None,
        metric.worst_key: worst(scores, default=None),
        metric.val_key: mean_of_defined(own[metric.name] for own in validation_scores(evaluations)),
    }

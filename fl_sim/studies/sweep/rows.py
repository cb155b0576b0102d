"""The numbers in one row of a sweep's table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fl_sim.reports.costs import count_flops, parameter_count
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.studies.sweep.results import Results, Row

MEDICAL_METRICS = ("balanced_accuracy", "macro_f1", "auc")
OVERALL_SCORES = ("accuracy", "balanced_accuracy", "auc")


def spread(values: Sequence[float]) -> float | None:
    """The sample standard deviation."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def worst_tenth(accuracies: Sequence[float]) -> float:
    return float(np.mean(sorted(accuracies)[: math.ceil(len(accuracies) / 10)]))


def confidence_interval(differences: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Student's 95% interval for the mean of paired differences."""
    from scipy.special import stdtrit

    if (deviation := spread(differences)) is None:
        return None, None
    half = float(stdtrit(len(differences) - 1, 0.975)) * deviation / math.sqrt(len(differences))
    return float(np.mean(differences)) - half, float(np.mean(differences)) + half


def row_values(row: Row, results: Results) -> dict[str, Any]:
    """Means over the seeds that completed. None is undefined."""
    runs = row.runs
    differences = [float(np.mean(gains)) for gains in results.gains(row, results.baseline)]
    plan = next((run.plan for run in runs.values()), None)
    flops = count_flops(plan) if plan else None
    low, high = confidence_interval(differences)
    return {
        "status": row.status,
        "chosen": row.chosen if row.validation else "",
        "seeds": len(runs),
        "accuracy_mean": mean_of_defined(row.values("accuracy_mean")),
        "std_across_seeds": spread(row.values("accuracy_mean")),
        "std_across_clients": mean_of_defined(row.values("accuracy_std")),
        "worst_tenth": mean_of_defined(
            worst_tenth(list(run.accuracies.values())) for run in runs.values() if run.accuracies
        ),
        "beat_local_percent": mean_of_defined(
            100.0 * (gain > 0) for gain in results.gains_over_local(row)
        ),
        "gain_over_baseline": mean_of_defined(differences),
        "gain_ci95_low": low,
        "gain_ci95_high": high,
        "val_accuracy": mean_of_defined(row.values("val_accuracy")),
        "target_accuracy": mean_of_defined(row.values("target_accuracy")),
        **{key: mean_of_defined(row.values(f"{key}_mean")) for key in MEDICAL_METRICS},
        "auc_undefined_clients": sum(
            one["auc"] is None for run in runs.values() for one in run.summary["clients"].values()
        ),
        **{key: mean_of_defined(row.values(key)) for key in ("bytes_up", "bytes_down", "seconds")},
        "private_parameters": parameter_count(plan, "private") if plan else None,
        "training_flops": flops.training if flops else None,
        "inference_flops": flops.inference if flops else None,
        "clients_scored": sum(len(run.accuracies) for run in runs.values()),
        "clients_in_all": sum(len(run.summary["clients"]) for run in runs.values()),
        **{
            f"overall_{key}": mean_of_defined(
                (run.summary["overall"] or {}).get(key) for run in runs.values()
            )
            for key in OVERALL_SCORES
        },
    }

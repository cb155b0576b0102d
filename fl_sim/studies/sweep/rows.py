"""The numbers in one row of a sweep's table."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fl_sim import compat
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.metric import LOSS, Metric
from fl_sim.reports.costs import count_flops, parameter_count
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.studies.sweep.results import Row, Run, SweepResults
from fl_sim.tasks.task import Task


def other_metrics(task: Task) -> list[Metric]:
    """List the metrics that each client reports, apart from the headline and the loss."""
    return [metric for metric in task.metrics[1:] if metric is not LOSS]


def sample_std(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def _worst_tenth(scores: Iterable[float], metric: Metric) -> float:
    """Average the worst tenth of the scores, rounding their number up."""
    worst_first = sorted(scores, reverse=not metric.higher_is_better)
    return float(np.mean(worst_first[: math.ceil(len(worst_first) / 10)]))


def confidence_interval(differences: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Compute Student's 95% interval for the mean of paired differences."""
    from scipy.special import stdtrit

    deviation = sample_std(differences)
    if deviation is None:
        return None, None
    half = float(stdtrit(len(differences) - 1, 0.975)) * deviation / math.sqrt(len(differences))
    return float(np.mean(differences)) - half, float(np.mean(differences)) + half


def row_values(row: Row, results: SweepResults) -> dict[str, Any]:
    """Compute a row of table.csv, as means over the completed seeds. None means undefined."""
    task = results.task
    runs = list(row.runs.values())
    values = {
        "status": row.status,
        "chosen": row.chosen if row.validation else "",
        "seeds": len(runs),
        **_headline_values(row, results),
    }
    for metric in other_metrics(task):
        values[metric.name] = mean_of_defined(row.values(metric.mean_key))
    clients = [client for run in runs for client in run.summary["clients"].values()]
    if AUC in task.metrics:
        values["auc_undefined_clients"] = sum(client[AUC.name] is None for client in clients)
    values |= _cost_values(row)
    values["clients_scored"] = sum(len(run.scores) for run in runs)
    values["clients_in_all"] = len(clients)
    overall = [run.summary["overall"] or {} for run in runs]
    for metric in task.reported_metrics:
        by_seed = [scores.get(metric.name) for scores in overall]
        values[f"overall_{metric.name}"] = mean_of_defined(by_seed)
    values["bytes_down_training"] = mean_of_defined(map(_training_downloads, runs))
    for name in results.logged_names:
        values[name] = mean_of_defined(run.summary.get("logged", {}).get(name) for run in runs)
    return values


def _training_downloads(run: Run) -> int:
    return sum(compat.training_bytes_down(one, run.plan) for one in run.folder.read_metrics())


def _headline_values(row: Row, results: SweepResults) -> dict[str, float | None]:
    metric = results.task.headline
    means = row.values(metric.mean_key)
    scored_runs = [run for run in row.runs.values() if run.scores]
    worst_tenths = [_worst_tenth(run.scores.values(), metric) for run in scored_runs]
    beats_local = [100.0 if gain > 0 else 0.0 for gain in results.gains_over_local(row)]
    gains = [float(np.mean(by_client)) for by_client in results.gains(row, results.baseline)]
    low, high = confidence_interval(gains)
    return {
        metric.mean_key: mean_of_defined(means),
        "std_across_seeds": sample_std(means),
        "std_across_clients": mean_of_defined(row.values(metric.std_key)),
        "worst_tenth": mean_of_defined(worst_tenths),
        "beat_local_percent": mean_of_defined(beats_local),
        "gain_over_baseline": mean_of_defined(gains),
        "gain_ci95_low": low,
        "gain_ci95_high": high,
        metric.val_key: mean_of_defined(row.values(metric.val_key)),
        metric.target_key: mean_of_defined(row.values(metric.target_key)),
    }


def _cost_values(row: Row) -> dict[str, float | None]:
    plan = row.first_run.plan if row.first_run else None
    flops = count_flops(plan) if plan else None
    return {
        **{key: mean_of_defined(row.values(key)) for key in ("bytes_up", "bytes_down", "seconds")},
        "private_parameters": parameter_count(plan, "private") if plan else None,
        "training_flops": flops.training if flops else None,
        "inference_flops": flops.inference if flops else None,
    }

"""A finished run's results, as lines for the terminal."""

import shlex
from pathlib import Path
from typing import Any

from fl_sim.settings.fields import Settings
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import listing
from fl_sim.utils.terminal import aligned, coverage, percent, printable

_MAX_CLIENTS_LISTED = 100
_POSITIVE_SCORES = {"sensitivity": "sensitivity", "specificity": "specificity", "auc": "AUC"}


def describe_result(summary: dict[str, Any], settings: Settings) -> str:
    """Tabulate each client's headline score, and summarize them."""
    metric, clients = task_for(settings).headline, summary["clients"]
    lines = []
    if len(clients) <= _MAX_CLIENTS_LISTED:
        rows = [
            [name, client["n_train"], client["n_test"], metric.number(client[metric.name])]
            for name, client in clients.items()
        ]
        lines.append(aligned([["client", "train", "test", metric.words], *rows]))
    mean = metric.text(summary[metric.mean_key])
    spread, worst = metric.number(summary[metric.std_key]), metric.number(summary[metric.worst_key])
    lines.append(f"mean client {metric.words} {mean} (spread {spread}, worst {worst})")
    among = coverage(summary["clients_scored"], len(clients))
    if among:
        lines[-1] += f", over {among}"
    privacy = summary.get("privacy") or {}
    for figures in ("sizes", "scores"):
        sites = privacy.get(f"noised_{figures}")
        if sites:
            lines.append(f"{figures} with privacy noise: {printable(listing(sites))}")
    if summary[metric.target_key] is not None:
        lines.append(f"target {metric.words} {metric.text(summary[metric.target_key])}")
    lines += _describe_positive(summary)
    lines.append(report_line(Path(settings.out), settings.report))
    return "\n".join(lines)


def _describe_positive(summary: dict[str, Any]) -> list[str]:
    positive = summary.get("positive")
    if not positive:
        return []
    scores = [f"{name} {percent(positive[key])}" for key, name in _POSITIVE_SCORES.items()]
    return [printable(f"positive ({', '.join(positive['classes'])}): {', '.join(scores)}")]


def report_line(out: Path, is_written: bool) -> str:
    if is_written:
        return f"report: {out / 'report.html'}"
    return f"to write the report: fl-sim report {shlex.quote(str(out))}"


def describe_overall(summary: dict[str, Any], settings: Settings) -> str:
    """Give the scores on all the clients' test images together, or "" if they are not known."""
    overall = summary["overall"]
    if not overall:
        return ""
    metrics = task_for(settings).reported_metrics
    scores = [f"{metric.words} {metric.text(overall[metric.name])}" for metric in metrics]
    if overall.get("noised"):
        scores.append("from noised counts: the report has their intervals")
    return f"overall {', '.join(scores)}"

"""One run's report.html."""

import math
from typing import Any

from fl_sim.metrics.metric import LOSS
from fl_sim.metrics.state import EvaluationResults, Predictions
from fl_sim.protocol.plan import SERVER, PhasePlan, Plan
from fl_sim.reports import plots
from fl_sim.reports.costs import parameter_count
from fl_sim.reports.expert_report import expert_parts
from fl_sim.reports.page import Part, Plot, write_page
from fl_sim.reports.predictions import MISTAKES, PREDICTIONS_CSV, write_cases
from fl_sim.reports.privacy_report import privacy_parts
from fl_sim.reports.score_report import NUMBERS
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import read_evaluation_results
from fl_sim.runs.results.summary import sound_summary
from fl_sim.settings.layers import format_value
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import plural
from fl_sim.utils.terminal import coverage

Records = list[dict[str, Any]]


def write_run_report(folder: RunFolder) -> None:
    plan, summary, records = folder.read_plan(), sound_summary(folder), folder.read_metrics()
    complete = summary.get("status") == "completed"
    parts: list[Part] = []
    links: list[str] = []
    scope = plan.settings.scope
    metric = task_for(plan.settings).headline
    keys = {
        "mean client": metric.mean_key,
        "worst client": metric.worst_key,
        "validation": metric.val_key,
    }
    scores = {name: curve(records, key) for name, key in keys.items()}
    scores = {name: line for name, line in scores.items() if line[0]}
    loss = curve(records, "train_loss")
    if scores or loss[0]:
        parts.append(Plot("Learning curves", plots.learning_curves(scores, loss, metric)))
    if complete:
        if results := read_evaluation_results(folder):
            report = results.overall.task.report(results)
            parts += report.parts()
            report.write_numbers(folder.path)
            links = _write_cases(folder, plan, results)
        parts += [*_clients(plan, summary), *expert_parts(plan, folder, records)]
    else:  # they would be of the shorter run that this one extends
        for name in (NUMBERS, PREDICTIONS_CSV, MISTAKES):
            (folder.path / name).unlink(missing_ok=True)
    parts += privacy_parts(plan)
    parts += [_left_out(records), *split_plot(plan), *_traffic(plan, records), _settings(plan)]
    lead = [_outcome(plan, summary, len(records)), *(f"Note: {note}" for note in plan.notes)]
    write_page(
        folder.report_file,
        f"{plan.settings.method} on {len(plan.split_sizes)} clients"
        + ("" if scope == "federated" else f", {scope}"),
        lead + links,
        parts,
        summary.get("warnings", plan.warnings),
    )


def curve(records: Records, key: str) -> plots.Curve:
    known = [record for record in records if record.get(key) is not None]
    return [record["round"] for record in known], [record[key] for record in known]


def _outcome(plan: Plan, summary: dict[str, Any], committed: int) -> str:
    if summary.get("status") != "completed":
        status, cause = summary.get("status", "unfinished"), summary.get("error", "")
        return f"Status: {status}, with {committed} of {plan.rounds} rounds committed. {cause}"
    metric, rounds = task_for(plan.settings).headline, summary["rounds"]
    text = f"After {rounds} {plural('round', rounds)} and {summary['seconds']:.0f} s, "
    if summary["reported_round"] != rounds:
        text += f"with the models of round {summary['reported_round']}, "
    text += f"the mean client {metric.words}"
    if plan.sites_with_noised_scores:
        text += ", by noised counts,"
    text += f" is {metric.text(summary[metric.mean_key])}"
    among = coverage(summary["clients_scored"], len(plan.split_sizes))
    if among:
        text += f", over {among}"
    spread, worst = metric.number(summary[metric.std_key]), metric.text(summary[metric.worst_key])
    text += (
        f". Its standard deviation across clients is {spread}, and the worst client has {worst}."
    )
    target = summary[metric.target_key]
    if target is not None:
        text += f" On the unseen domain {plan.settings.target}, it is {metric.text(target)}."
    return text


def _write_cases(folder: RunFolder, plan: Plan, results: EvaluationResults) -> list[str]:
    held = {**results.clients, SERVER: results.target}
    images = {name: one for name, one in held.items() if isinstance(one, Predictions)}
    if not images:
        return []
    return write_cases(folder.split_file, plan.job.classes, images, plan.settings.target)


def _clients(plan: Plan, summary: dict[str, Any]) -> list[Part]:
    task, clients = task_for(plan.settings), summary["clients"]
    metrics = [metric for metric in task.metrics if metric is not LOSS]
    rows = [
        [
            name + _noise_mark(plan, name),
            *(str(client[key]) for key in ("n_train", "n_val", "n_test")),
            *(metric.number(client[metric.name]) for metric in metrics),
        ]
        for name, client in clients.items()
    ]
    in_percent = all(metric.unit == "%" for metric in metrics)
    note = (
        f"{'In percent, on' if in_percent else 'On'} each client's own test split. "
        "A score is n/a where that has one class, a policy withholds it or noise drowns it."
    )
    header = ["Client", "Train", "Val", "Test", *(metric.title for metric in metrics)]
    table = Table("Clients", header, rows, [note])
    headline = task.headline
    scores = {name: client[headline.name] for name, client in clients.items()}
    scores = {name: score for name, score in scores.items() if score is not None}
    if not scores:
        return [table]
    bars = plots.client_bars(scores, headline)
    return [Plot(f"Each client's {headline.words}", bars, "The dashed line is the mean."), table]


def _noise_mark(plan: Plan, site: str) -> str:
    if site in plan.sites_with_noised_scores:
        return " (noised)"
    return " (noised sizes)" if site in plan.job.sizes else ""


def _left_out(records: Records) -> Table:
    rows = [
        [client, str(record["round"]), why]
        for record in records
        for client, why in record["left_out"].items()
    ]
    return Table("Clients left out of a round", ["Client", "Round", "Reason"], rows)


def split_plot(plan: Plan, title: str = "The split") -> list[Part]:
    if not any(held.class_counts for held in plan.split_sizes.values()):
        return []
    return [
        Plot(
            title,
            plots.split(plan.split_sizes, plan.job.classes),
            "Images of each class on each client; white is none.",
        )
    ]


def _traffic(plan: Plan, records: Records) -> list[Part]:
    def total(phase: PhasePlan, key: str) -> str:
        return byte_size(sum(record[key] for record in records if record["phase"] == phase.name))

    def uploaded(phase: PhasePlan) -> list[str]:
        if phase.on_server:
            return []
        names = (
            {name for sent in phase.sends.values() for name in sent}
            if phase.sends
            else plan.tensors
        )
        return [name for name in plan.names("shared") if name in names]

    def senders(phase: PhasePlan, name: str) -> str:
        clients = [client for client, sent in phase.sends.items() if name in sent]
        return clients[0] if len(clients) == 1 else "each client that trains"

    shared, private, frozen = (
        parameter_count(plan, role) for role in ("shared", "private", "frozen")
    )
    sent = Table(
        "Bytes sent",
        ["Phase", "Rounds", "Trained by", "To the server", "To the clients"],
        [
            [
                phase.name,
                str(sum(record["phase"] == phase.name for record in records)),
                "the server" if phase.on_server else "the clients",
                total(phase, "bytes_up"),
                total(phase, "bytes_down"),
            ]
            for phase in plan.phases
        ],
        [
            f"What a deployment sends, evaluation included. {shared:,} numbers are shared, "
            f"{private:,} stay private and {frozen:,} are frozen. Beside the tensors below, a "
            "client sends only overall numbers, such as its image counts and its scores."
        ],
    )
    leaving = Table(
        "Tensors that leave a client",
        ["Tensor", "Phase", "Sent by", "Shape", "Numbers"],
        [
            [
                name,
                phase.name,
                senders(phase, name),
                " × ".join(map(str, shape)),
                f"{math.prod(shape):,}",
            ]
            for phase in plan.phases
            for name in uploaded(phase)
            for shape in [plan.tensors[name].shape]
        ]
        or [["none", "", "", "", ""]],
    )
    return [sent, leaving]


def _settings(plan: Plan) -> Table:
    settings = plan.settings
    unused = ["engine", *["data"] * (not settings.target)] if settings.federation else []
    written = {key: format_value(value) for key, value in settings.as_written().items()}
    rows = [[key, text] for key, text in written.items() if text and key not in unused]
    return Table("Settings", ["Key", "Value"], rows, [f"The run's id is {plan.job.run_id}."])

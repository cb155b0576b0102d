"""One run's report.html."""

import math
import shutil
from typing import Any

from fl_sim import compat
from fl_sim.metrics.metric import LOSS
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.job import counting_notes
from fl_sim.protocol.plan import SERVER, Plan
from fl_sim.protocol.shared_folder import PLOTS
from fl_sim.reports import plots
from fl_sim.reports.cohort_report import cohort_table, cohorts_of
from fl_sim.reports.costs import parameter_count
from fl_sim.reports.expert_report import expert_parts
from fl_sim.reports.page import Part, Plot, write_page
from fl_sim.reports.predictions import MISTAKES, PREDICTIONS_CSV, write_run_cases
from fl_sim.reports.privacy_report import privacy_parts
from fl_sim.reports.score_report import NUMBERS
from fl_sim.reports.subgroup_report import parts_without_sums
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import read_evaluation_results, site_details
from fl_sim.runs.results.summary import load_summary
from fl_sim.settings.layers import format_value
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.utils.errors import plural
from fl_sim.utils.terminal import coverage

Records = list[dict[str, Any]]


def write_run_outputs(folder: RunFolder) -> None:
    """Write the run's report or, if the setting `report` is false, only the numbers beside it."""
    plan = folder.read_plan()
    if plan.settings.report:
        write_run_report(folder)
        return
    # Any such files are those of the shorter run that this one extends.
    for name in (folder.report_file.name, NUMBERS, PREDICTIONS_CSV, MISTAKES):
        (folder.path / name).unlink(missing_ok=True)
    shutil.rmtree(folder.path / PLOTS, ignore_errors=True)
    is_completed = load_summary(folder).get("status") == "completed"
    results = read_evaluation_results(folder) if is_completed else None
    if results:
        results.overall.task.report(results).write_numbers(folder.path)
        _write_cases(folder, plan, results, with_page=False)


def write_run_report(folder: RunFolder) -> None:
    """Write report.html, and for a completed run its evaluation and predictions."""
    plan = folder.read_plan()
    summary = load_summary(folder)
    records = folder.read_metrics()
    parts = [*_learning_curves(plan, records), *_logged_values(records)]
    links: list[str] = []
    verdict: list[str] = []
    if summary.get("status") == "completed":
        outcome = _describe_result(plan, summary)
        results = read_evaluation_results(folder)
        if results:
            report = results.overall.task.report(results)
            parts = [*report.lead_parts(), *parts, *report.parts()]
            verdict = report.summary()
            report.write_numbers(folder.path)
            links = _write_cases(folder, plan, results)
        elif plan.settings.federation and folder.checkpoint_file.exists():
            sites = site_details(folder.reported_state(folder.read_state()))
            parts += parts_without_sums(sites, score_options(plan.job))
        parts += [*_clients(plan, summary), *expert_parts(plan, folder, records)]
    else:
        status, error = summary.get("status", "unfinished"), summary.get("error", "")
        outcome = (
            f"Status: {status}, with {len(records)} of {plan.rounds} rounds committed. {error}"
        )
        # Any such files are those of the shorter run that this one extends.
        for name in (NUMBERS, PREDICTIONS_CSV, MISTAKES):
            (folder.path / name).unlink(missing_ok=True)
    parts += privacy_parts(plan)
    parts += [_left_out(records), *cohort_parts(plan)]
    parts += [_bytes_sent(plan, records), _tensors_sent(plan), _settings(plan)]
    title = f"{plan.settings.method} on {len(plan.split_sizes)} clients"
    if plan.settings.scope != "federated":
        title += f", {plan.settings.scope}"
    notes = [f"Note: {note}" for note in plan.notes]
    lead = [outcome, *notes, *counting_notes(plan.job.examples), *links]
    warnings = summary.get("warnings", plan.warnings)
    write_page(folder.report_file, title, lead, parts, warnings, verdict)


def _learning_curves(plan: Plan, records: Records) -> list[Part]:
    metric = task_for(plan.settings).headline
    curves = {
        "mean client": _curve(records, metric.mean_key),
        "worst client": _curve(records, metric.worst_key),
        "validation": _curve(records, metric.val_key),
    }
    scores = {name: curve for name, curve in curves.items() if curve[0]}
    loss = _curve(records, "train_loss")
    if not (scores or loss[0]):
        return []
    return [Plot("Learning curves", plots.learning_curves(scores, loss, metric))]


def _logged_values(records: Records) -> list[Part]:
    rows = [{"round": record["round"], **record.get("logged", {})} for record in records]
    names = sorted({name for row in rows for name in row} - {"round"})
    if not names:
        return []
    picture = plots.panels({name: {"": _curve(rows, name)} for name in names}, "round")
    return [Plot("The method's own values", picture, "Means over the clients.")]


def _curve(records: Records, key: str) -> plots.Curve:
    known = [record for record in records if record.get(key) is not None]
    return [record["round"] for record in known], [record[key] for record in known]


def _describe_result(plan: Plan, summary: dict[str, Any]) -> str:
    metric = task_for(plan.settings).headline
    rounds = summary["rounds"]
    text = f"The mean client {metric.words} is {metric.text(summary[metric.mean_key])}"
    if plan.sites_with_noised_scores:
        text += " by noised counts"
    among = coverage(summary["clients_scored"], len(plan.split_sizes))
    if among:
        text += f", over {among}"
    text += f", after {rounds} {plural('round', rounds)} and {summary['seconds']:.0f} s"
    if summary["reported_round"] != rounds:
        text += f", with the models of round {summary['reported_round']}"
    spread = metric.number(summary[metric.std_key])
    worst = metric.text(summary[metric.worst_key])
    text += (
        f". Its standard deviation across clients is {spread}, and the worst client has {worst}."
    )
    target = summary[metric.target_key]
    if target is not None:
        text += f" On the unseen domain {plan.settings.target}, it is {metric.text(target)}."
    return text


def _write_cases(
    folder: RunFolder, plan: Plan, results: EvaluationResults, with_page: bool = True
) -> list[str]:
    by_party = {**results.clients, SERVER: results.target}
    predictions = {
        name: state for name, state in by_party.items() if isinstance(state, Predictions)
    }
    if not predictions:
        return []
    target = plan.settings.target
    return write_run_cases(folder.split_file, plan.job.classes, predictions, target, with_page)


def _clients(plan: Plan, summary: dict[str, Any]) -> list[Part]:
    task, clients = task_for(plan.settings), summary["clients"]
    metrics = [metric for metric in task.metrics if metric is not LOSS]
    rows = [
        [
            name + _noise_suffix(plan, name),
            *(str(client[key]) for key in ("n_train", "n_val", "n_test")),
            *(metric.number(client[metric.name]) for metric in metrics),
        ]
        for name, client in clients.items()
    ]
    in_percent = all(metric.unit == "%" for metric in metrics)
    note = (
        f"{'In percent, on' if in_percent else 'On'} each client's own test split. "
        "A score is n/a if that split lacks a class, a policy withholds it, or it is too noisy."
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


def _noise_suffix(plan: Plan, site: str) -> str:
    if site in plan.sites_with_noised_scores:
        return " (noised)"
    return " (noised sizes)" if site in plan.job.sizes else ""


def _left_out(records: Records) -> Table:
    rows = [
        [client, str(record["round"]), reason]
        for record in records
        for client, reason in record["left_out"].items()
    ]
    return Table("Clients left out of a round", ["Client", "Round", "Reason"], rows)


def cohort_parts(plan: Plan, of_which: str = "") -> list[Part]:
    """Make the cohort table and, in a simulation, the plot of the split."""
    table = cohort_table(cohorts_of(plan), f"The cohort{of_which}")
    if not any(sizes.class_counts for sizes in plan.split_sizes.values()):
        return [table]
    picture = plots.split(plan.split_sizes, plan.job.classes)
    note = "Images of each class on each client; white is none."
    return [table, Plot(f"The split{of_which}", picture, note)]


def _bytes_sent(plan: Plan, records: Records) -> Table:
    rows = []
    for phase in plan.phases:
        in_phase = [record for record in records if record["phase"] == phase.name]
        trained_by = "the server" if phase.on_server else "the clients"
        up = byte_size(sum(record["bytes_up"] for record in in_phase))
        down = byte_size(sum(record["bytes_down"] for record in in_phase))
        training = byte_size(sum(compat.training_bytes_down(one, plan) for one in in_phase))
        rows.append([phase.name, str(len(in_phase)), trained_by, up, training, down])
    shared, private, frozen = (
        parameter_count(plan, role) for role in ("shared", "private", "frozen")
    )
    note = (
        f"What a deployment sends. Evaluation adds only to the downloads. {shared:,} numbers are "
        f"shared, {private:,} stay private and {frozen:,} are frozen. Beside the tensors below, a "
        "client sends only overall numbers, such as its image counts and its scores."
    )
    header = ["Phase", "Rounds", "Trained by", "To the server", "To the clients", "With evaluation"]
    return Table("Bytes sent", header, rows, [note])


def _tensors_sent(plan: Plan) -> Table:
    rows = []
    for phase in plan.phases:
        if phase.on_server:
            continue
        for name in plan.names("shared"):
            senders = [client for client, sent in phase.sends.items() if name in sent]
            if phase.sends and not senders:
                continue
            sent_by = senders[0] if len(senders) == 1 else "each client that trains"
            shape = plan.tensors[name].shape
            dimensions = " × ".join(map(str, shape))
            rows.append([name, phase.name, sent_by, dimensions, f"{math.prod(shape):,}"])
    header = ["Tensor", "Phase", "Sent by", "Shape", "Numbers"]
    return Table("Tensors that leave a client", header, rows or [["none", "", "", "", ""]])


def _settings(plan: Plan) -> Table:
    settings = plan.settings
    unused = []
    if settings.federation:
        unused.append("engine")
        if not settings.target:
            unused.append("data")
    written = {key: format_value(value) for key, value in settings.as_written().items()}
    rows = [[key, text] for key, text in written.items() if text and key not in unused]
    return Table("Settings", ["Key", "Value"], rows, [f"The run's id is {plan.job.run_id}."])

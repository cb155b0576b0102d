"""One run's report.html."""

import math
from typing import Any

from fl_sim.metrics.predictions import EvaluationResults, Predictions
from fl_sim.protocol.plan import SERVER, PhasePlan, Plan
from fl_sim.reports import plots
from fl_sim.reports.clinical_report import NUMBERS, ClinicalReport
from fl_sim.reports.costs import parameter_count
from fl_sim.reports.expert_report import expert_parts
from fl_sim.reports.page import Part, Plot, write_page
from fl_sim.reports.predictions import MISTAKES, PREDICTIONS_CSV, write_cases
from fl_sim.reports.privacy_report import privacy_parts
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import read_evaluation_results
from fl_sim.runs.results.summary import sound_summary
from fl_sim.settings.layers import shown
from fl_sim.utils.errors import plural
from fl_sim.utils.terminal import coverage, percent

Records = list[dict[str, Any]]


def write_run_report(folder: RunFolder) -> None:
    plan, summary, records = folder.read_plan(), sound_summary(folder), folder.read_metrics()
    complete = summary.get("status") == "completed"
    parts: list[Part] = []
    links: list[str] = []
    scope = plan.settings.scope
    accuracy = {name: curve(records, key) for name, key in _CURVES.items()}
    accuracy = {name: one for name, one in accuracy.items() if one[0]}
    loss = curve(records, "train_loss")
    if accuracy or loss[0]:
        parts.append(Plot("Learning curves", plots.learning_curves(accuracy, loss)))
    if complete:
        if results := read_evaluation_results(folder):
            parts += (clinical := ClinicalReport(results)).parts()
            clinical.write_numbers(folder.path)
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


_CURVES = {
    "mean client": "accuracy_mean",
    "worst client": "accuracy_worst",
    "validation": "val_accuracy",
}


def curve(records: Records, key: str) -> plots.Curve:
    known = [record for record in records if record.get(key) is not None]
    return [record["round"] for record in known], [record[key] for record in known]


def _outcome(plan: Plan, summary: dict[str, Any], committed: int) -> str:
    if summary.get("status") != "completed":
        status, cause = summary.get("status", "unfinished"), summary.get("error", "")
        return f"Status: {status}, with {committed} of {plan.rounds} rounds committed. {cause}"
    mean, spread, worst, target = (
        percent(summary[key])
        for key in ("accuracy_mean", "accuracy_std", "accuracy_worst", "target_accuracy")
    )
    rounds = summary["rounds"]
    chose = bool(summary["reported_round"] != rounds)
    among = coverage(summary["clients_scored"], len(plan.split_sizes))
    noised = ", by noised counts," if plan.sites_with_noised_scores else ""
    return (
        f"After {rounds} {plural('round', rounds)} and {summary['seconds']:.0f} s, "
        + f"with the models of round {summary['reported_round']}, " * chose
        + f"the mean client accuracy{noised} is {mean}%{among and f', over {among}'}. "
        f"Its standard deviation across clients is {spread}, and the worst client has {worst}%."
    ) + (
        f" On the unseen domain {plan.settings.target}, it is {target}%." if target != "n/a" else ""
    )


def _write_cases(folder: RunFolder, plan: Plan, results: EvaluationResults) -> list[str]:
    held = {**results.clients, SERVER: results.target}
    images = {name: one for name, one in held.items() if isinstance(one, Predictions)}
    if not images:
        return []
    return write_cases(folder.split_file, plan.job.classes, images, plan.settings.target)


def _clients(plan: Plan, summary: dict[str, Any]) -> list[Part]:
    clients = summary["clients"]
    accuracies = {
        name: one["accuracy"] for name, one in clients.items() if one["accuracy"] is not None
    }
    counts, scores = (
        ("n_train", "n_val", "n_test"),
        ("accuracy", "balanced_accuracy", "macro_f1", "auc"),
    )
    table = Table(
        "Clients",
        ["Client", "Train", "Val", "Test", "Accuracy", "Balanced accuracy", "Macro-F1", "AUC"],
        [
            [
                name + _noise_mark(plan, name),
                *(str(one[k]) for k in counts),
                *(percent(one[k]) for k in scores),
            ]
            for name, one in clients.items()
        ],
        [
            "In percent, on each client's own test split. "
            "A score is n/a where that has one class, a policy withholds it or noise drowns it."
        ],
    )
    bars = (
        [
            Plot(
                "Each client's accuracy",
                plots.client_bars(accuracies),
                "The dashed line is the mean.",
            )
        ]
        if accuracies
        else []
    )
    return [*bars, table]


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
    written = {key: shown(value) for key, value in settings.as_written().items()}
    rows = [[key, text] for key, text in written.items() if text and key not in unused]
    return Table("Settings", ["Key", "Value"], rows, [f"The run's id is {plan.job.run_id}."])

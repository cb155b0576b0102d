"""sent.html: all that has left a real site, for its privacy officer. It names no patient."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fl_sim.privacy.secure_aggregation import CHECK
from fl_sim.reports.page import Part, Prose, write_page
from fl_sim.reports.table_formats import Table
from fl_sim.settings.layers import format_value
from fl_sim.site import provenance
from fl_sim.site.budget_report import describe_spending
from fl_sim.site.history import SentEntry, sent_entries
from fl_sim.site.privacy_ledger import Account
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import listing, plural

SENT_PAGE = "sent.html"
_EXACT, _NOISED, _PUBLIC = "exact", "noised", "tells nothing of the images"
_TABLES = {
    "answers": "right and wrong",
    "confusion": "confusion matrix",
    "ranks": "histograms",
    "structures": "with and without a structure",
    "dice": "Dice",
    "false_alarm_rate": "false alarms",
}
_NEVER_SENT = (
    "No image, file name, patient's id or single prediction is ever part of a message. Even so, a "
    "small exact count, or the difference of two, can show one patient's result, and weights "
    "without noise can reveal images. The server also sees when the site is connected, and how "
    "long it takes to reply."
)


def write_sent_report(state: SiteState) -> Path:
    entries, accounts = sent_entries(state), state.read_ledger().runs
    policy = format_value(state.read_policy().as_written()) or "none"
    runs: dict[str, list[SentEntry]] = {}
    for entry in entries:
        runs.setdefault(entry.run, []).append(entry)
    parts: list[Part] = [
        Prose("Privacy", {"Now": [f"policy: {policy}", *describe_spending(state)]}),
        _runs(runs, accounts),
        _contents(runs),
        _sizes(entries),
        _errors(entries),
    ]
    count = f"{len(entries):,} {plural('message', len(entries))}"
    when = f", from {_time(entries[0])} to {_time(entries[-1])}" if entries else ""
    lead = [f"This site has sent {count}{when}. sent.jsonl has each of them.", _NEVER_SENT]
    title = f"What has left the site {state.read_info()['name']}"
    warning = provenance.warning(state)
    write_page(state.path / SENT_PAGE, title, lead, parts, [warning] if warning else [])
    return state.path / SENT_PAGE


def _time(entry: SentEntry) -> str:
    return entry.time.replace("T", " ").replace("+00:00", " UTC")


def _runs(runs: dict[str, list[SentEntry]], accounts: dict[str, Account]) -> Table:
    rows = []
    for run, entries in runs.items():
        if not run:
            continue
        account = accounts.get(run)
        if account:
            cost = f"{account.epsilon:.3g}"
        elif any(map(_is_exact, entries)):
            cost = "no guarantee"
        else:
            cost = "0"
        methods = listing(dict.fromkeys(entry.method for entry in entries if entry.method))
        rows.append([run[:8], methods, _time(entries[0]), _time(entries[-1]), cost])
    note = (
        "A run's ε covers what the next table marks as noised, and nothing that it marks exact. A "
        "round is charged before its work, so a run that was stopped may have an ε and no reply."
    )
    return Table("Runs", ["Run", "Method", "First reply", "Last reply", "ε"], rows, [note])


def _is_exact(entry: SentEntry) -> bool:
    has_cohort = "cohort" in (entry.report.get("survey") or {})
    return bool(entry.tensors) or entry.has_exact_scores or has_cohort


def _contents(runs: dict[str, list[SentEntry]]) -> Table:
    rows = []
    for run, entries in runs.items():
        counts = Counter(item for entry in entries for item in _items(entry))
        rows += [[run[:8] or "before a run", *item, f"{n:,}"] for item, n in counts.items()]
    note = "A reply that was asked for again is counted again here, though it was charged once."
    return Table("What was sent", ["Run", "What", "Protection", "Times"], rows, [note])


def _items(entry: SentEntry) -> Iterator[tuple[str, str]]:
    """List what one reply held, each with how it was protected."""
    yield from _site_info_items(entry)
    yield from _training_items(entry)
    yield from _evaluation_items(entry.report.get("evaluation") or {})
    if entry.report.get("undecided"):
        yield "that the run awaits approval", _PUBLIC
    elif "error" in entry.report:
        yield "a refusal or an error", "its words are below"


def _site_info_items(entry: SentEntry) -> Iterator[tuple[str, str]]:
    site_info = entry.report.get("survey") or {}
    if "classes" in site_info:
        yield f"class names: {listing(site_info['classes'], most=30)}", "treated as public"
    if "image_size" in site_info:
        yield "an image size", _PUBLIC if entry.is_limited else _EXACT
    if "examples" in site_info:
        yield "whether it has bags or volumes", "treated as public"
    if any("volumes" in record for record in (site_info, *site_info.get("evaluations", ()))):
        yield "how its volumes are read", _EXACT
    if "holding" in site_info:
        yield "numbers of images by split, and a hash of the images", _EXACT
    if "grey_span" in site_info:
        yield "the images' range of grey levels", _EXACT
    if "leaked" in site_info:
        yield "the number of test images that are copies", _EXACT
    if "sizes" in site_info:
        yield "numbers of units by split", _NOISED
    if site_info.keys() & {"layout", "limit", "epsilon_left"}:
        yield "hashes of the model, and any terms of the site's limit", _PUBLIC
    if "cohort" in site_info:
        yield "counts of patients, images and classes, and any histograms of all the images", _EXACT
    if "noised_cohort" in site_info:
        yield "counts of units by class and by size, and a histogram of grey levels", _NOISED
    if "left_out" in site_info:
        yield "the number of images that a model had been trained on", _EXACT
    for evaluation in site_info.get("evaluations", ()):
        yield from _evaluation_items(evaluation)
    if "offer" in site_info:
        yield "a public key for secure aggregation", _PUBLIC


def _training_items(entry: SentEntry) -> Iterator[tuple[str, str]]:
    if entry.tensors:
        shapes = [tensor["shape"] for name, tensor in entry.tensors.items() if name != CHECK]
        protection = _NOISED if entry.is_charged else _EXACT
        if CHECK in entry.tensors:
            protection += ", under secure aggregation"
        yield f"weights or statistics: {sum(map(math.prod, shapes)):,} numbers", protection
    if "loss" in entry.report:
        yield "the training loss", _EXACT
    if "peak_memory" in entry.report:
        yield "the peak memory of training", _EXACT


def _evaluation_items(evaluation: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for split, name in (("val", "validation"), ("test", "test"), ("positive", "positive classes'")):
        details = evaluation.get("details", {}).get(split, {})
        if details.keys() & {"everyone", "scores"}:
            yield f"the number of {name} patients, and any results for the positive classes", _EXACT
        if "by_patient" in details:
            yield f"counts of the {name} results by patient", _EXACT
        for column in details.get("subgroups", {}) | details.get("subgroup_scores", {}):
            yield f"{name} results by {column}, with the names of its values", _EXACT
        if split in evaluation:
            yield f"{name} scores", _EXACT
        if split in evaluation.get("sums", {}):
            has_confusion = "confusion" in evaluation["sums"][split]
            what = "a confusion matrix and histograms" if has_confusion else "sums of the scores"
            yield f"{what} of the {name} images", _EXACT
        if split in evaluation.get("noised", {}):
            tables = [_TABLES[table] for table in evaluation["noised"][split]["tables"]]
            yield f"counts of the {name} results: {listing(tables)}", _NOISED


def _sizes(entries: list[SentEntry]) -> Table:
    rows: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        site_info = entry.report.get("survey") or {}
        if "sizes" in site_info:
            sizes = site_info["sizes"]
            counts = [sizes[split] for split in ("train", "val", "test")]
            protection = f"noised by about {sizes['noise']:.0f}"
        elif "holding" in site_info:
            counts = [
                site_info["holding"].get(f"n_{split}", 0) for split in ("train", "val", "test")
            ]
            protection = _EXACT
        else:
            continue
        cells = (*(f"{count:,}" for count in counts), protection)
        rows.setdefault(cells, [_time(entry), *cells])
    header = ["First sent", "Training", "Validation", "Test", "Protection"]
    return Table("Sizes that were sent", header, list(rows.values()))


def _errors(entries: list[SentEntry]) -> Table:
    texts = Counter(entry.report["error"] for entry in entries if "error" in entry.report)
    rows = [[text, f"{count:,}"] for text, count in texts.items()]
    return Table("Refusals and errors, as the server got them", ["Text", "Times"], rows)

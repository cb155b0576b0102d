"""The runs that a site has taken part in, and how far each got there."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import Field, model_validator

from fl_sim.compat import upgrade_sent_entry
from fl_sim.io.tensors import load_tensors
from fl_sim.protocol.plan import RoundInfo
from fl_sim.protocol.record import Record
from fl_sim.site.privacy_ledger import Ledger
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError, MachineError, listing

SNAPSHOT = "evaluated.safetensors"
RUN_WARNINGS = "warnings.json"
CATCHING_UP = "To bring it up to date, repeat the run's command while the site is running."


class SentEntry(Record):
    """A line of a site's sent.jsonl."""

    time: str = ""
    run: str
    round: int | None
    kind: str
    release: str = ""
    """The version of fl-sim that wrote it, or "" for 0.2.0 and earlier."""
    method: str = ""
    is_limited: bool = False
    """Whether the policy had `epsilon`, so that the gate checked it."""
    report: dict[str, Any] = Field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    charged: list[str] = Field(default_factory=list)
    """The ids of the ledger's releases that paid for it."""
    charged_without_id: bool = False
    """Whether it was charged by fl-sim 0.2.0, which logged no ids."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: object) -> object:
        return upgrade_sent_entry(stored) if isinstance(stored, dict) else stored

    @property
    def is_charged(self) -> bool:
        return bool(self.charged) or self.charged_without_id

    @property
    def has_exact_scores(self) -> bool:
        answered = (self.report.get("survey") or {}).get("evaluations", ())
        evaluations = [self.report.get("evaluation", {}), *answered]
        return any(one.keys() & {"test", "val", "sums", "details"} for one in evaluations)


@dataclass
class PastRun:
    """What a site knows of one run."""

    id: str
    has_model: bool = False
    sent_without_noise: bool = False
    """Whether the site has uploaded tensors without noise."""
    finished: bool = False
    """Whether the run's last instruction to this site was to finish."""
    last_round: int = 0
    """The highest round that the site has heard of, or the last round of a finished run."""

    def shortfall(self, model: RoundInfo) -> str:
        """Explain why that round's model is not the run's final one, or return "" if it is."""
        if not self.finished:
            return (
                f"this is round {model.round} of the run {self.id}, which this site has not seen "
                f"finish. {CATCHING_UP}"
            )
        if not model.final or model.round < self.last_round:
            return (
                f"this is round {model.round} of the run {self.id}, and this site missed its last "
                f"round. {CATCHING_UP}"
            )
        return ""


def past_runs(state: SiteState, current: str = "") -> list[PastRun]:
    """List a site's runs from its log, with the most recently active last.

    `current` is the id of a run in progress, which is listed even if it has sent nothing yet.
    """
    models = sorted(state.path.glob(f"runs/*/{SNAPSHOT}"), key=lambda path: path.stat().st_mtime_ns)
    runs = {path.parent.name: PastRun(path.parent.name, has_model=True) for path in models}
    for entry in sent_entries(state):
        if entry.kind not in ("reserve", "train", "evaluate", "finish"):
            continue
        run = runs.pop(entry.run, None) or PastRun(entry.run)
        run.finished = entry.kind == "finish"
        entry_round = entry.round or 0
        run.last_round = entry_round if run.finished else max(run.last_round, entry_round)
        if entry.tensors and not entry.is_charged:
            run.sent_without_noise = True
        runs[run.id] = run
    if current and current not in runs:
        runs[current] = PastRun(current)
    return list(runs.values())


def choose_run(state: SiteState, wanted: str | None) -> tuple[PastRun, list[PastRun]]:
    """Return the run whose id starts with `wanted`, or the latest with a model, and all runs."""
    runs = past_runs(state)
    with_models = [run for run in runs if run.has_model]
    if not with_models:
        raise InputError(f"{state.path} holds no model yet: no run has evaluated this site.")
    matching = [run for run in with_models if run.id.startswith((wanted or "").strip().lower())]
    if wanted is not None and len(matching) != 1:
        raise InputError(
            f"{state.path} holds models of {len(matching) or 'no'} runs whose id starts with "
            f"'{wanted}'. Choose from: {describe_runs(with_models)}."
        )
    return matching[-1], runs


def evaluated_round(state: SiteState, run_id: str) -> int | None:
    """Return the round of the site's model for a run, or None if it has none."""
    with suppress(MachineError):
        return int(load_tensors(state.run(run_id) / SNAPSHOT)[1]["turn"]["round"])
    return None


def checked_ledger(state: SiteState) -> Ledger:
    """Read the ledger, and refuse it if it lacks a charge that is in the log of what was sent."""
    entries = sent_entries(state)
    ledger = state.read_ledger()  # second, since a running site charges before it logs
    if _lacks_charges(ledger, entries):
        problem = "is older than" if state.ledger_file.exists() else "is missing, unlike"
        raise InputError(
            f"{state.ledger_file} {problem} the log of what this site has sent, so what it has "
            "spent is not known. Put back the newest copy: an older one is refused."
        )
    return ledger


def _lacks_charges(ledger: Ledger, entries: list[SentEntry]) -> bool:
    logged = {release for entry in entries for release in entry.charged}
    if logged - ledger.release_ids():
        return True
    # Charges without ids can only be counted: each distinct upload was one release.
    uploads = {(entry.run, repr(entry.tensors)) for entry in entries if entry.charged_without_id}
    counts = Counter(run for run, _ in uploads)
    return any(
        run not in ledger.runs or len(ledger.runs[run].releases) < count
        for run, count in counts.items()
    )


def describe_runs(runs: list[PastRun]) -> str:
    """Name the runs for a message, with the latest first."""
    return listing(
        f"{run.id} ({'finished' if run.finished else 'unfinished'})" for run in reversed(runs)
    )


def sent_entries(state: SiteState) -> list[SentEntry]:
    entries = []
    with suppress(FileNotFoundError), state.sent_file.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # cut off by a crash
                entries.append(SentEntry.model_validate_json(line.strip(b"\0")))
    return entries

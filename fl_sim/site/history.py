"""The runs that a site has taken part in, and how far each got there."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from fl_sim.io.tensors import load_tensors
from fl_sim.protocol.plan import RoundInfo
from fl_sim.protocol.record import Record
from fl_sim.site.ledger import Ledger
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
    """The version that wrote it, or "" for 0.2.0 and earlier."""
    method: str = ""
    is_limited: bool = False
    """Whether the policy had `epsilon`, so that the gate checked it."""
    report: dict[str, Any] = Field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    charged: list[str] | bool = False
    """The ledger's releases that paid for it. Release 0.2.0 said only whether one did."""

    @property
    def has_exact_scores(self) -> bool:
        return bool(self.report.get("evaluation", {}).keys() & {"test", "val", "sums"})


@dataclass
class PastRun:
    id: str
    has_model: bool = False
    has_sent_plainly: bool = False
    """Whether it has uploaded tensors that had no noise."""
    finished: bool = False
    """Whether the last that the site heard of it was its end."""
    last_round: int = 0
    """The highest that the site has heard of; once finished, the run's last."""

    def shortfall(self, model: RoundInfo) -> str:
        """Why the model of that turn is not the finished run's last, if it is not."""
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


def past_runs(state: SiteState, begun: str = "") -> list[PastRun]:
    """In the order in which they last worked here, from the log of all that the site has sent."""
    models = sorted(state.path.glob(f"runs/*/{SNAPSHOT}"), key=lambda path: path.stat().st_mtime_ns)
    runs = {path.parent.name: PastRun(path.parent.name, has_model=True) for path in models}
    for entry in sent_entries(state):
        if entry.kind in ("reserve", "train", "evaluate", "finish"):
            run = runs.pop(entry.run, None) or PastRun(entry.run)
            run.finished, heard = entry.kind == "finish", entry.round or 0
            run.last_round = heard if run.finished else max(run.last_round, heard)
            run.has_sent_plainly |= bool(entry.tensors and not entry.charged)
            runs[run.id] = run
    return [*runs.values(), *[PastRun(begun)] * bool(begun and begun not in runs)]


def choose_run(state: SiteState, wanted: str | None) -> tuple[PastRun, list[PastRun]]:
    """The run whose id starts with `wanted`, or else the latest with a model; and all the runs."""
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
    """The round of the model that the site holds of a run."""
    with suppress(MachineError):
        return int(load_tensors(state.run(run_id) / SNAPSHOT)[1]["turn"]["round"])
    return None


def checked_ledger(state: SiteState) -> Ledger:
    """Read the ledger, and refuse one that lacks a charge which the log of what was sent has."""
    entries = [entry for entry in sent_entries(state) if entry.charged]
    ledger = state.read_ledger()  # second, since a running site charges before it logs
    logged = {one for entry in entries if isinstance(entry.charged, list) for one in entry.charged}
    is_behind = bool(logged - ledger.release_ids())
    # Release 0.2.0 logged no ids, but each different upload was one release.
    uploads = {(entry.run, repr(entry.tensors)) for entry in entries if entry.charged is True}
    for run, count in Counter(run for run, _ in uploads).items():
        is_behind |= run not in ledger.runs or len(ledger.runs[run].releases) < count
    if is_behind:
        problem = "is older than" if state.ledger_file.exists() else "is missing, unlike"
        raise InputError(
            f"{state.ledger_file} {problem} the log of what this site has sent, so what it has "
            "spent is not known. Put back the newest copy: an older one is refused."
        )
    return ledger


def describe_runs(runs: list[PastRun]) -> str:
    """The latest first."""
    return listing(f"{run.id} ({'' if run.finished else 'un'}finished)" for run in reversed(runs))


def sent_entries(state: SiteState) -> list[SentEntry]:
    entries = []
    with suppress(FileNotFoundError), state.sent_file.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # cut off by a crash
                entries.append(SentEntry.model_validate_json(line.strip(b"\0")))
    return entries

"""The runs that a site has taken part in, and how far each got there."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fl_sim.basics.errors import InputError, MachineError, listing
from fl_sim.basics.tensor_files import load_tensors
from fl_sim.client.site_state import SiteState
from fl_sim.privacy.ledger import Ledger
from fl_sim.protocol.plan import Turn

SNAPSHOT = "evaluated.safetensors"
CATCHING_UP = "To bring it up to date, repeat the run's command while the site is running."


@dataclass
class PastRun:
    id: str
    has_model: bool = False
    has_uploaded: bool = False
    finished: bool = False
    """Whether the last that the site heard of it was its end."""
    last_round: int = 0
    """The highest that the site has heard of; once finished, the run's last."""

    def shortfall(self, model: Turn) -> str:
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
    for entry in _entries(state):
        if entry["kind"] in ("train", "evaluate", "finish"):
            run = runs.pop(entry["run"], None) or PastRun(entry["run"])
            run.finished, heard = entry["kind"] == "finish", entry["round"] or 0
            run.last_round = heard if run.finished else max(run.last_round, heard)
            run.has_uploaded |= entry["tensors"]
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
    if not state.ledger.file.exists() and any(entry["charged"] for entry in _entries(state)):
        raise InputError(
            f"{state.ledger.file} is missing, though this site has spent privacy. "
            "Restore it from a backup."
        )
    return state.ledger


def describe_runs(runs: list[PastRun]) -> str:
    """The latest first."""
    return listing(f"{run.id} ({'' if run.finished else 'un'}finished)" for run in reversed(runs))


def _entries(state: SiteState) -> list[dict[str, Any]]:
    entries = []
    with suppress(FileNotFoundError), state.sent_file.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # cut off by a crash
                entry = json.loads(line.strip(b"\0"))
                kept = {key: entry[key] for key in ("run", "round", "kind")}
                entries.append(kept | {key: bool(entry.get(key)) for key in ("tensors", "charged")})
    return entries

"""Following a site's sent.jsonl as it grows, and logging each entry in words."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from fl_sim.protocol.queries import QUERY_KINDS
from fl_sim.settings.fields import Settings
from fl_sim.site.history import CATCHING_UP, evaluated_round
from fl_sim.site.state import SiteState

log = logging.getLogger("fl_sim")


class SentLog:
    """A reader of the entries that the worker appends to sent.jsonl after this was created."""

    def __init__(self, state: SiteState) -> None:
        self._state = state
        state.sent_file.touch(0o600)
        self._read_up_to = state.sent_file.stat().st_size
        self._shown_notes: set[tuple[str, str]] = set()

    def new_entries(self) -> Iterator[dict[str, Any]]:
        with self._state.sent_file.open("rb") as file:
            file.seek(self._read_up_to)
            for line in file.read().split(b"\n")[:-1]:
                self._read_up_to += len(line) + 1
                if line:
                    entry = json.loads(line)
                    _log_entry(self._state, entry)
                    self._log_local_note(entry)
                    yield entry

    def _log_local_note(self, entry: dict[str, Any]) -> None:
        """Log a note that was kept from the server once, though each instruction repeats it."""
        note = entry["run"], entry["not_sent"]
        if entry["not_sent"] and (entry["report"].get("error") or note not in self._shown_notes):
            log.warning("%s", entry["not_sent"])
        self._shown_notes.add(note)


def _log_entry(state: SiteState, entry: dict[str, Any]) -> None:
    report = entry["report"]
    if report.get("undecided"):
        return
    sent_scores = report.get("evaluation", {}).get("test")
    local_scores = {
        key.removeprefix("own_"): value for key, value in entry.items() if key.startswith("own_")
    }
    if report.get("error"):
        step = {"train": "training", "evaluate": "evaluation"}.get(entry["kind"])
        what = f"round {entry['round']}: {step} failed" if step else "told the server"
        log.warning("%s: %s", what, report["error"])
    elif entry["kind"] in QUERY_KINDS:
        if "announcement" in entry:
            log.info("answered the server: %s", entry["announcement"])
    elif "announcement" in entry:
        log.info("joining a run: %s", entry["announcement"])
    elif entry["kind"] == "train":
        loss = f"loss {report['loss']:.3f}, " if "loss" in report else ""
        log.info("round %d: %ssent %d tensors", entry["round"], loss, len(entry["tensors"]))
    elif sent_scores:
        log.info("round %d: %s", entry["round"], _main_score(entry, sent_scores))
    elif local_scores:
        log.info("round %d: %s, which stays here", entry["round"], _main_score(entry, local_scores))
    elif entry["kind"] == "cancel":
        log.info("the run %s was cancelled, and holds no more of the budget.", entry["run"])
    elif entry["kind"] == "finish" and evaluated_round(state, entry["run"]) == entry["round"]:
        log.info("the run is finished. `fl-sim export` takes this site's model.")
    elif entry["kind"] == "finish":
        log.warning("the run is finished, but this site missed its last round. %s", CATCHING_UP)


def _main_score(entry: dict[str, Any], scores: dict[str, float | None]) -> str:
    from fl_sim.tasks.registry import task_for  # most of a site's commands never need it

    settings = Settings(task=entry["task"]) if "task" in entry else Settings()
    metric = task_for(settings).headline
    return f"{metric.words} {metric.text(scores[metric.name])}"

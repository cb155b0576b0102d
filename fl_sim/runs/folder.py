"""The run folder, and its one commit point."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from fl_sim.compat import migrated
from fl_sim.io.files import read_json, read_record, replacing, write_json, write_text, writing
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.protocol.plan import RUN_FORMAT, Plan
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.server.state import CHOSEN, Checkpoint, State
from fl_sim.server.stopping import reports_its_last_round
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError, MachineError

_RECORD_KEYS = {"phase", "seconds", "train_loss", "bytes_up", "bytes_down", "left_out"}


class RunFolder(SharedFolder):
    @property
    def plan_file(self) -> Path:
        return self.path / "run.json"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def shared_file(self) -> Path:
        return self.path / "shared.safetensors"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    def read_plan(self) -> Plan:
        if not self.plan_file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.plan_file.name}.")
        return migrated(read_record(self.plan_file, Plan, RUN_FORMAT))

    def write_plan(self, plan: Plan) -> None:
        write_text(self.plan_file, plan.model_dump_json() + "\n")
        write_text(self.path / "config.toml", tomli_w.dumps(plan.settings.as_written()))

    def read_summary(self) -> dict[str, Any]:
        """Empty if it is missing or damaged, since the checkpoint holds all that it says."""
        with suppress(InputError, KeyError, TypeError):
            summary = read_json(self.summary_file)
            if summary["status"] != "completed" or summary.keys() >= self._result_keys():
                return dict(summary)
        return {}

    def _result_keys(self) -> set[str]:
        metric = task_for(self.read_plan().settings).headline
        return {"rounds", "clients", "seconds", metric.mean_key, metric.val_key, metric.target_key}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary_file, summary)

    def commit(self, state: State) -> None:
        """The rename inside `save_tensors` is the instant at which a round has happened."""
        checkpoint = state.checkpoint
        pinned = {self._pinned_file(retain.round) for retain in checkpoint.retained.values()}
        if (
            previous := self._pinned_file(checkpoint.round - 1)
        ) in pinned and not previous.exists():
            self._keep_checkpoint_as(previous)
        save_tensors(
            self.checkpoint_file, state.stored_tensors(), checkpoint.model_dump(mode="json")
        )
        for file in set(self.path.glob("checkpoint-*")) - pinned:
            file.unlink()

    def append_metrics(self, checkpoint: Checkpoint) -> None:
        with writing(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(checkpoint.record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def read_state(self, pinned_round: int | None = None) -> State:
        file = self.checkpoint_file if pinned_round is None else self._pinned_file(pinned_round)
        return State.from_stored(self.read_plan(), *load_tensors(file))

    def reported_state(self, state: State) -> State:
        """Of a run that is over: the state whose models it reports, as a last round's."""
        if reports_its_last_round(state):
            return state
        number = getattr(state.checkpoint.retained.get(CHOSEN), "round", state.round)
        chosen = state if number == state.round else self.read_state(number)
        # The clients keep the newest round's tensors too, from which more rounds would go on.
        kept = state.checkpoint.retained | {"newest": state.retain()}
        chosen = replace(chosen, plan=state.plan.cut_at(number)).with_checkpoint(retained=kept)
        if not (result := state.checkpoint.result):
            return chosen
        return chosen.with_checkpoint(
            evaluations=result.evaluations, totals=result.totals, final=True
        )

    def begun_plan(self) -> Plan | None:
        """The plan of a run that has something to resume."""
        return self.read_plan() if self.plan_file.exists() and self.has_progress() else None

    def has_progress(self) -> bool:
        """Whether it holds rounds that a run can go on from."""
        if self.plan_file.exists() and self.read_plan().own_loop:
            return False
        if self.metrics_file.exists():
            return True
        if not self.checkpoint_file.exists():
            return False
        checkpoint = self.read_state().checkpoint
        return checkpoint.round > 0 or checkpoint.reserved

    def read_metrics(self) -> list[dict[str, Any]]:
        """Up to the first line that is damaged, or in the middle of being written."""
        records: list[dict[str, Any]] = []
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            for line in self.metrics_file.read_bytes().split(b"\n")[:-1]:
                if (record := json.loads(line))["round"] != len(records) + 1 or _RECORD_KEYS - set(
                    record
                ):
                    break
                records.append(record)
        return records

    def repair_metrics(self, checkpoint: Checkpoint) -> None:
        """Make the file end as the checkpoint does, after a kill, a power cut or going back."""
        if not checkpoint.round:
            self.metrics_file.unlink(missing_ok=True)
        elif (text := self.mended_metrics(checkpoint)) is not None:
            write_text(self.metrics_file, text)

    def mended_metrics(self, checkpoint: Checkpoint) -> str | None:
        """None if the file needs no mending."""
        last, records = [*checkpoint.earlier_records, checkpoint.record], self.read_metrics()
        if len(records) < (before := checkpoint.round - len(last)):
            raise MachineError(
                f"{self.metrics_file} is damaged from line {len(records) + 1}, which is further "
                "back than the checkpoint can rebuild. Restore it from a backup."
            )
        text = "".join(json.dumps(record) + "\n" for record in [*records[:before], *last])
        whole = self.metrics_file.exists() and self.metrics_file.read_bytes() == text.encode()
        return None if whole else text

    def _pinned_file(self, server_round: int) -> Path:
        return self.path / f"checkpoint-{server_round:06}.safetensors"

    def _keep_checkpoint_as(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.unlink(missing_ok=True)
            try:
                partial.hardlink_to(self.checkpoint_file)
            except OSError:  # some shared file systems have no links
                shutil.copyfile(self.checkpoint_file, partial)

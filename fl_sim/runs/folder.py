"""The run folder, and its one commit point."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout
from pydantic import Field

from fl_sim.basics.errors import InputError, MachineError
from fl_sim.basics.files import read_json, read_record, write_json, write_text, writing
from fl_sim.basics.names import file_name
from fl_sim.basics.tensor_files import Tensors, load_tensors, save_tensors
from fl_sim.plan import RUN_FORMAT, Evaluation, Plan, Record


class Checkpoint(Record):
    round: int = 0
    versions: dict[str, int] = Field(default_factory=dict)
    """Each client's last accepted round."""
    record: dict[str, Any] = Field(default_factory=dict)
    """The round's line in metrics.jsonl, which is appended only after the commit."""
    evaluations: dict[str, Evaluation] = Field(default_factory=dict)
    final: bool = False
    """Whether it was evaluated as a run's last round."""
    peak_memory: int = 0
    """Of any process that trained a client, in bytes."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def plan_file(self) -> Path:
        return self.path / "run.json"

    @property
    def split_file(self) -> Path:
        return self.path / "split.safetensors"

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

    @property
    def exchange(self) -> Path:
        return self.path / "exchange"

    def client(self, name: str) -> Path:
        return self.path / "clients" / file_name(name)

    def read_plan(self) -> Plan:
        if not self.plan_file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.plan_file.name}.")
        return read_record(self.plan_file, Plan, RUN_FORMAT)

    def write_plan(self, plan: Plan) -> None:
        write_text(self.plan_file, plan.model_dump_json() + "\n")
        write_text(self.path / "config.toml", tomli_w.dumps(plan.settings.as_written()))

    def read_summary(self) -> dict[str, Any]:
        return dict(read_json(self.summary_file)) if self.summary_file.exists() else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary_file, summary)

    def commit(self, checkpoint: Checkpoint, shared: Tensors) -> None:
        """The rename inside `save_tensors` is the instant at which a round has happened."""
        save_tensors(self.checkpoint_file, shared, checkpoint.model_dump(mode="json"))
        if checkpoint.round:
            with writing(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(checkpoint.record) + "\n")
                file.flush()
                os.fsync(file.fileno())

    def read_checkpoint(self) -> tuple[Checkpoint, Tensors]:
        shared, note = load_tensors(self.checkpoint_file)
        return Checkpoint.model_validate(note), shared

    def has_progress(self) -> bool:
        if self.metrics_file.exists():
            return True
        return self.checkpoint_file.exists() and self.read_checkpoint()[0].round > 0

    def read_metrics(self) -> list[dict[str, Any]]:
        """Whole lines only, since the last may be in the middle of being written."""
        lines = (
            self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        )
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise MachineError(
                f"{self.metrics_file} is damaged: {error}. Restore it from a backup."
            ) from error

    def repair_metrics(self, checkpoint: Checkpoint) -> None:
        """Finish the commit that a kill cut off between its rename and its line."""
        records = self.read_metrics()
        if len(records) < checkpoint.round - 1:
            raise MachineError(
                f"{self.metrics_file} is damaged: it lacks committed rounds. "
                "Restore it from a backup."
            )
        if checkpoint.round and len(records) != checkpoint.round:
            kept = [*records[: checkpoint.round - 1], checkpoint.record]
            write_text(self.metrics_file, "".join(json.dumps(record) + "\n" for record in kept))


LOCK_NAME = ".lock"


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold `folder` against other processes. The system frees it if this one is killed."""
    lock = FileLock(folder / LOCK_NAME, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(
            f"another process is using {folder}. Wait for it, or choose another folder."
        ) from error
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()

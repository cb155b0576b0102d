"""TensorBoard's event files, which mirror metrics.jsonl so that each round appears once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fl_sim.io.files import writing
from fl_sim.runs.execute.progress import OnRound
from fl_sim.runs.folder import RunFolder
from fl_sim.tasks.registry import task_for

_TAGS = {
    "train_loss": "train/loss",
    "val_score": "validation/score",
    "seconds": "cost/seconds",
    "bytes_up": "cost/bytes_up",
    "bytes_down": "cost/bytes_down",
    "bytes_down_training": "cost/bytes_down_training",
}
_MAX_CLIENTS = 100


@contextmanager
def tensorboard_callback(folder: RunFolder) -> Iterator[OnRound]:
    """Yield a callback that writes each committed round to TensorBoard."""
    events = _EventWriter(folder)
    try:
        events.catch_up()
        yield events.add
    finally:
        events.catch_up()  # a run that ends early scores its last round again, or rolls back
        events.close()


class _EventWriter:
    def __init__(self, run: RunFolder) -> None:
        metric = task_for(run.read_plan().settings).headline
        self._run = run
        self._folder = run.path / "tensorboard"
        self._metric = metric
        self._tags = _TAGS | {
            metric.mean_key: f"test/{metric.mean_key}",
            metric.worst_key: f"test/{metric.worst_key}",
            metric.val_key: f"validation/{metric.name}",
        }
        self._writer: Any = None
        self._written: list[dict[str, Any]] = []

    def add(self, record: dict[str, Any]) -> None:
        if record["round"] == len(self._written) + 1:
            self._write([record])
        elif record["round"] > len(self._written):  # an engine died before it reported a round
            self.catch_up()

    def catch_up(self) -> None:
        """Write the rounds that are missing, or all of them again if any has changed."""
        records = self._run.read_metrics()
        if not self._writer or records[: len(self._written)] != self._written:
            self._restart()
        self._write(records[len(self._written) :])

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _restart(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        with writing(self._folder):
            for file in self._folder.glob("events.out.tfevents.*"):
                file.unlink()
            # `purge_step` makes a TensorBoard that is open forget what it has read.
            self._writer = SummaryWriter(str(self._folder), purge_step=0)
            self._written = []

    def _write(self, records: list[dict[str, Any]]) -> None:
        with writing(self._folder):
            for record in records:
                scalars = {tag: record.get(key) for key, tag in self._tags.items()}
                by_client = record.get(self._metric.by_client_key, {})
                if len(by_client) <= _MAX_CLIENTS:
                    scalars |= {f"clients/{name}": value for name, value in by_client.items()}
                logged = record.get("logged", {})
                scalars |= {f"logged/{name}": value for name, value in logged.items()}
                for tag, value in scalars.items():
                    if value is not None:
                        self._writer.add_scalar(tag, value, record["round"])
            self._writer.flush()
        self._written += records

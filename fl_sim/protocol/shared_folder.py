"""The part of a run folder through which the server and simulated workers meet."""

from dataclasses import dataclass
from pathlib import Path

from fl_sim.utils.names import file_name

DATA_PAGE, PLOTS = "data.html", "plots"
PREDICTIONS = "predictions.safetensors"
PREDICTION_PREFIXES = {"test": "", "val": "val_"}
"""By split, of the tensors in that file."""


@dataclass(frozen=True)
class SharedFolder:
    path: Path

    @property
    def split_file(self) -> Path:
        return self.path / "split.safetensors"

    @property
    def exchange(self) -> Path:
        return self.path / "exchange"

    def client(self, name: str) -> Path:
        return self.path / "clients" / file_name(name)

    def predictions_file(self, client: str) -> Path:
        return self.client(client) / PREDICTIONS

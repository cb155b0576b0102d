"""The part of a run folder that both the server and the simulated workers use."""

from dataclasses import dataclass
from pathlib import Path

from fl_sim.utils.names import file_name

DATA_PAGE = "data.html"
PLOTS = "plots"
PREDICTIONS = "predictions.safetensors"
PREDICTION_PREFIXES = {"test": "", "val": "val_"}
"""The prefix of each split's tensor names in the predictions file."""


@dataclass(frozen=True)
class SharedFolder:
    path: Path

    @property
    def split_file(self) -> Path:
        return self.path / "split.safetensors"

    @property
    def exchange(self) -> Path:
        """The folder of short-lived files: tensors in transit, and workers' claims on clients."""
        return self.path / "exchange"

    def client(self, name: str) -> Path:
        return self.path / "clients" / file_name(name)

    def predictions_file(self, client: str) -> Path:
        return self.client(client) / PREDICTIONS

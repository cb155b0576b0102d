"""The tensors that an aggregator has given to single clients, on the server's disk."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fl_sim.io.tensors import Tensors, load_tensors, save_tensors
from fl_sim.utils.names import file_name


@dataclass(frozen=True)
class ClientModels:
    """A file for each client and round. Only those that the checkpoint names count."""

    folder: Path

    def load(self, client: str, version: int) -> Tensors:
        return load_tensors(self._path(client, version))[0]

    def save(self, client: str, version: int, tensors: Tensors) -> None:
        save_tensors(self._path(client, version), tensors)

    def keep_only(self, versions: Iterable[Mapping[str, int]]) -> None:
        """Delete every other file. This is safe only once these versions are committed."""
        kept = {self._path(*pair) for by_client in versions for pair in by_client.items()}
        for path in set(self.folder.glob("*")) - kept:
            path.unlink(missing_ok=True)

    def _path(self, client: str, version: int) -> Path:
        return self.folder / f"{file_name(client)}-{version:06}.safetensors"

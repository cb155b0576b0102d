"""A client's private tensors on its own disk, versioned by the round that made them."""

from dataclasses import dataclass
from pathlib import Path

from fl_sim.io.tensors import Tensors, load_tensors, save_tensors
from fl_sim.utils.errors import MachineError


@dataclass(frozen=True)
class StateStore:
    """The versions of one client's private tensors.

    Only the server's checkpoint knows which version counts, so every instruction names one.
    """

    folder: Path
    run_id: str

    def load(self, version: int) -> Tensors:
        """Read a version. Version 0 exists only under `init-from`, and is otherwise empty."""
        if version == 0 and not self._path(0).exists():
            return {}
        tensors, note = load_tensors(self._path(version))
        if note["run"] != self.run_id:
            raise MachineError(
                f"{self._path(version)} belongs to another run. Restore this run's from a backup."
            )
        return tensors

    def save(self, version: int, tensors: Tensors) -> None:
        save_tensors(self._path(version), tensors, {"run": self.run_id})

    def keep_only(self, *versions: int) -> None:
        """Delete every other version. This is safe only if the server has committed these."""
        for path in set(self.folder.glob("state-*")) - set(map(self._path, versions)):
            path.unlink(missing_ok=True)

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version:06}.safetensors"

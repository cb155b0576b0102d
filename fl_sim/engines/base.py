"""What an engine is."""

from abc import ABC, abstractmethod

from fl_sim.runs.folder import RunFolder
from fl_sim.runs.progress import Progress


class Engine(ABC):
    """Runs prepared run folders, one after another, and pays for its start-up once."""

    @abstractmethod
    def run(self, folder: RunFolder, progress: Progress) -> None:
        """Return when the run is complete, or raise a RunError."""

    @abstractmethod
    def close(self) -> None:
        """Leave no process behind."""

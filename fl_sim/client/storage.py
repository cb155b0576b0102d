"""A client's storage: the seam between a simulated client and one on a real site."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fl_sim.data.selections import ClientData, for_evaluation, load_selections, sharing_features
from fl_sim.data.sources.listing import file_stamp
from fl_sim.io.files import writing
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import methods
from fl_sim.privacy.secure_random import simulated_secret
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import ClientResult, Instruction, SiteInfo
from fl_sim.protocol.plan import RoundInfo
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.protocol.wires import FileWire, Wire
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.errors import LostDeviceError, MachineError, describe_exception
from fl_sim.utils.names import file_name


@dataclass(frozen=True)
class Trained:
    """The outcome of one client's training in a round."""

    report: ClientResult
    upload: Tensors
    private: Tensors


Work = Callable[[bytes], Trained]
"""A function that trains for one round, given the secret from which its noise is drawn."""


class Scored(NamedTuple):
    """The outcome of one client's evaluation in a round."""

    evaluation: Evaluation
    logits: dict[str, np.ndarray]
    data: ClientData
    """The images that the logits are of."""


class Storage(ABC):
    """It gives a client its images and its folder, and decides what may leave."""

    wire: Wire
    is_limited = False
    """Whether a privacy limit holds here, under which no failure may depend on the images."""

    @property
    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def data(self, client: str) -> ClientData: ...

    def evaluation_data(self, client: str) -> ClientData:
        return self.data(client)

    @abstractmethod
    def folder(self, client: str) -> Path: ...

    @abstractmethod
    def admit(self) -> None:
        """Raise if the job may not be done here, or not with the code that it began with."""

    @abstractmethod
    def release(self, runner: ModelRunner, client: str, received: Tensors, work: Work) -> Trained:
        """Call `work` to train, unless its result is already stored or may not leave."""

    @abstractmethod
    def pair_secrets(self, client: str) -> dict[str, bytes]:
        """Return the secret that the client shares with each other one, for secure aggregation."""

    def evaluate(
        self, runner: ModelRunner, client: str, round_info: RoundInfo, received: Tensors
    ) -> Scored:
        data = self.evaluation_data(client)
        return Scored(*runner.evaluate(client, round_info, data), data)

    def reserve(self, runner: ModelRunner) -> None:  # noqa: B027
        """Set aside the run's whole cost, on a site with a privacy limit."""

    def finished(self) -> None:  # noqa: B027
        """Take note that the run is over, or was cancelled."""

    def tell_administrator(self, text: str) -> None:  # noqa: B027
        """Pass on something that the server must not hear."""

    def device_lost(self, error: Exception) -> None:  # noqa: B027
        """Act on an error that has left CUDA unusable. A site's worker exits after its reply."""

    def claim(self, instruction: Instruction, client: str) -> bool:
        """Say whether this process is the one to serve the client."""
        return True

    def offer(self) -> SiteInfo | None:
        """Return a real site's public key for this run's secure aggregation."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raise now if the client's work would fail later."""

    def site_info(self, runner: ModelRunner | None) -> SiteInfo | None:
        """Describe a real site's data and, given a model, its split and that model too."""
        return None

    def earlier_private(self, runner: ModelRunner) -> Tensors | None:
        """Return a real site's private tensors of the run that this one starts from, if any."""
        return None

    def answer(self, received: Tensors) -> SiteInfo | None:
        """Answer a real site's query that belongs to no run."""
        return None

    def own_model(self) -> Tensors:
        """Return the weights that such a query asks of a real site, if it asks any."""
        return {}

    def evaluated(self, instruction: Instruction, shared: Tensors, private: Tensors) -> None:  # noqa: B027
        """Take note of the tensors that an evaluation has used."""

    def sending(
        self, report: ClientResult, tensors: Tensors, error: Exception | None = None
    ) -> tuple[ClientResult, Tensors]:
        """Return what may leave of a reply. Every reply comes here first, a failure's too."""
        return report, tensors


class SimulatedStorage(Storage):
    """The storage of a simulation, where any worker serves any client from the run folder."""

    def __init__(self, instruction: Instruction) -> None:
        self._run = SharedFolder(Path(instruction.folder))
        self._job = instruction.job
        self._round = instruction.round_info.round if instruction.round_info else 0
        self.wire = FileWire(self._run.exchange) if instruction.wire == "file" else Wire()

    @property
    def job(self) -> Job:
        return self._job

    def data(self, client: str) -> ClientData:
        return self._everyone()[client]

    def evaluation_data(self, client: str) -> ClientData:
        return for_evaluation(self._everyone(), client)

    def folder(self, client: str) -> Path:
        return self._run.client(client)

    def admit(self) -> None:
        job = self.job
        if methods.code(job.settings, job.method_root, as_loaded=True) != job.method_code:
            raise MachineError(
                f"the method {job.settings.method} has changed since this run began.\n"
                "Undo the edit to resume it, or choose another `out`."
            )

    def claim(self, instruction: Instruction, client: str) -> bool:
        if not instruction.queue:
            return True
        claim_file = self._run.exchange / f"{instruction.queue}-{file_name(client)}"
        with writing(claim_file), suppress(FileExistsError):
            claim_file.touch(exist_ok=False)
            return True
        return False

    def release(self, runner: ModelRunner, client: str, received: Tensors, work: Work) -> Trained:
        return work(simulated_secret(self.job.settings.seed, "noise", client, self._round))

    def device_lost(self, error: Exception) -> None:
        # Failing the whole message makes the launcher restart the engine, with new workers.
        cause = describe_exception(error).partition("\n")[0]
        raise LostDeviceError(f"the GPU failed, and needs a new process: {cause}") from error

    def pair_secrets(self, client: str) -> dict[str, bytes]:
        return {
            other: simulated_secret(self.job.settings.seed, "pair", *sorted([client, other]))
            for other in self.job.clients
            if other != client
        }

    def check(self) -> None:
        _require_visible(self._run.split_file, "out")
        _require_visible(self.data(self.job.clients[0])["train"].cache.folder, "cache-dir")

    def _everyone(self) -> dict[str, ClientData]:
        _require_visible(self._run.split_file, "out")
        return _selections(
            self._run.split_file, file_stamp(self._run.split_file), bool(self.job.settings.fold)
        )


@lru_cache(maxsize=1)
def _selections(path: Path, stamp: str, is_fold: bool) -> dict[str, ClientData]:
    """Load the split. `stamp` is only a cache key, so that a rewritten file is read again."""
    parties = load_selections(path)
    return sharing_features(parties) if is_fold else parties


def _require_visible(path: Path, key: str) -> None:
    if not path.exists():
        raise MachineError(
            f"a worker cannot see {path}.\nOn several machines, `{key}` must be a shared folder "
            "that has the same path on each. A SuperNode that holds its own images needs "
            "`data` in its --node-config."
        )

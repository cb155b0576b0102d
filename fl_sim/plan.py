"""Internal: what a run will do, as plain data that the server and the clients can read."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from fl_sim.config import Settings

RUN_FORMAT = 1
SERVER = ""
"""The name under which the server holds images. No client can have it."""

Role = Literal["shared", "private", "frozen"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Job(Record):
    """All that a client needs in order to build the run's model and to train it."""

    run_id: str
    settings: Settings
    classes: tuple[str, ...]
    clients: tuple[str, ...]
    image_size: int
    method_root: str = ""
    """The folder from which a user's own method is imported, in simulation."""


class Holding(Record):
    """How many images a client has."""

    n_train: int
    n_val: int
    n_test: int
    class_counts: dict[int, int] = {}
    """By label. Known in simulation only: real sites do not disclose it."""


class TensorSpec(Record):
    shape: tuple[int, ...]
    role: Role


class PhasePlan(Record):
    """A stretch of rounds in which the same tensors are trained, by the same parties."""

    name: str
    rounds: int
    on_server: bool = False
    everyone: bool = False
    scheduled: bool = False
    # By client. Empty means every shared tensor, for all of them.
    receives: dict[str, tuple[str, ...]] = {}
    sends: dict[str, tuple[str, ...]] = {}


class Plan(Record):
    format: int = RUN_FORMAT
    job: Job
    holdings: dict[str, Holding]
    server: Holding
    tensors: dict[str, TensorSpec]
    phases: tuple[PhasePlan, ...]
    fingerprints: dict[str, str]
    """Of the data, the split and the weights, by content, so that a resumed run may move."""
    device: str
    notes: tuple[str, ...] = ()

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def rounds(self) -> int:
        return sum(phase.rounds for phase in self.phases)

    @property
    def clients_per_round(self) -> int:
        return max(1, round(self.settings.fraction * len(self.holdings)))

    def names(self, role: Role) -> tuple[str, ...]:
        return tuple(name for name, spec in self.tensors.items() if spec.role == role)

    def phase_at(self, server_round: int) -> tuple[PhasePlan, int]:
        """The round's phase, and its number within it. The last phase takes any later round."""
        for phase in self.phases[:-1]:
            if server_round <= phase.rounds:
                return phase, server_round
            server_round -= phase.rounds
        return self.phases[-1], server_round

    def evaluates(self, server_round: int) -> bool:
        phase, number = self.phase_at(server_round)
        return number == phase.rounds or server_round % self.settings.eval_every == 0


class Turn(Record):
    """When a piece of work happens."""

    round: int
    phase: str
    final: bool = False


class Scores(Record):
    """On one split of one client. In percent, apart from the loss; None where undefined."""

    accuracy: float
    loss: float
    balanced_accuracy: float
    macro_f1: float
    auc: float | None


class Evaluation(Record):
    test: Scores | None = None
    val: Scores | None = None
    observed: dict[str, list[float]] = {}
    """Statistics of the method's own, over all the test images and never of one."""

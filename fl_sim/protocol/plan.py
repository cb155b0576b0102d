"""The plan: what a run will do, as plain data that is stored in its folder."""

import math
from typing import Literal, Self

from pydantic import Field

from fl_sim.protocol.job import Job
from fl_sim.protocol.privacy import Budget, Limit, NoisedSizes, Unit
from fl_sim.protocol.record import Record, stored_as
from fl_sim.settings.fields import Settings

RUN_FORMAT = 2
SERVER = ""
"""The name under which the server holds images. No client can have it."""
POOL = "(pooled)"
"""The one party that trains under `scope` pooled, on every client's training images."""

Solving = Literal["statistics", "losses"]
"""The two steps of solving for a closed-form head, named for what the clients send."""
Role = Literal["shared", "private", "frozen"]


class SplitSizes(Record):
    """The number of images in each split of one client."""

    n_train: int = Field(default=0, ge=0)
    n_val: int = Field(default=0, ge=0)
    n_test: int = Field(default=0, ge=0)
    n_patients: int = Field(default=0, ge=0)
    """The number of training patients. It is sent only under `epsilon`, for the sampling rate."""
    class_counts: dict[int, int] = Field(default_factory=dict)
    """The number of images of each label, in simulation only. Real sites do not disclose it."""

    @classmethod
    def from_noised(cls, sizes: NoisedSizes, unit: Unit) -> Self:
        """Count each unit as one image, since a site with a limit counts only units."""
        patients = sizes.train if unit == "patient" else 0
        return cls(n_train=sizes.train, n_val=sizes.val, n_test=sizes.test, n_patients=patients)

    @property
    def training_units(self) -> int:
        return self.n_patients or self.n_train


class TensorSpec(Record):
    """The shape of one of a model's tensors, and how a run treats it."""

    shape: tuple[int, ...]
    role: Role
    kind: Literal["parameter", "buffer", "statistic"] = "parameter"
    """A statistic, such as a control variate, is not one of the model's weights."""


class PhasePlan(Record):
    """A stretch of rounds in which the same tensors are trained, by the same parties."""

    name: str
    rounds: int
    on_server: bool = False
    everyone: bool = False
    """Whether every client takes part in each round, in place of a sample."""
    scheduled: bool = False
    """Whether the phase depends on its number of rounds, which therefore cannot be changed."""
    pooled: bool = False
    solves: Solving | None = None
    """The step of solving for the head that the phase performs, if it does not train."""
    # Tensor names by client. An empty mapping means that all clients use every shared tensor.
    receives: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    sends: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @property
    def trains(self) -> bool:
        """Whether it changes weights by training. If not, clients send statistics to be summed."""
        return self.solves is None


class RoundInfo(Record):
    """The round and the phase that an instruction belongs to."""

    round: int
    phase: str
    final: bool = False
    """Whether this round's evaluation is the one that the run reports."""


class Leaks(Record):
    """The test images that have a copy among the training or validation images."""

    indices: tuple[int, ...] = ()
    """Their positions in the image cache, in a simulation."""
    count: int = 0
    """An upper bound on their number on real sites, as far as the sites disclose it."""
    unused_patients: bool = False
    """Whether the data seems to name patients, whose images the split has not kept together."""


class Plan(Record):
    """Everything that is decided about a run before its first round."""

    format: int = RUN_FORMAT
    first_format: int = 1
    """The format in which the run began, which tells the defaults that it began with."""
    job: Job
    aggregator_root: str = ""
    aggregator_code: str = ""
    """The folder and the hash of a user's own aggregator, which only the server needs."""
    sampler_root: str = ""
    sampler_code: str = ""
    """Those of a user's own client sampler."""
    method_aggregates: bool = False
    """Whether the method brings its own aggregator for its weights."""
    has_client_models: bool = False
    """Whether an aggregator gives each client tensors of its own."""
    split_sizes: dict[str, SplitSizes] = stored_as("holdings")
    server: SplitSizes
    """The numbers of images that the server itself holds."""
    tensors: dict[str, TensorSpec]
    heads: tuple[tuple[str, str], ...] = ()
    """The names of each classifier's weight and bias, if they start in closed form."""
    phases: tuple[PhasePlan, ...]
    fingerprints: dict[str, str]
    """Hashes of the content of the data, the split and the weights, so that a run may be moved."""
    stored_size: tuple[int, int]
    """The height and width at which the cache holds the clients' images."""
    device: str
    activation_bytes: int = 0
    """An estimate of the memory that the activations of one image take."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Unlike notes, warnings bear on the result, and are shown wherever it is."""
    own_loop: bool = False
    """Whether a user's ServerApp drives the run. It may alter weights, so the run cannot resume."""
    equal_weights: bool = False
    chooses_round: bool = False
    """Whether early stopping picks the reported round, which is then unknown until the end."""
    budgets: dict[str, Budget] = Field(default_factory=dict)
    limits: dict[str, Limit] = Field(default_factory=dict)
    """The terms of each real site whose policy has `epsilon`."""
    allowed: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Those of `evaluate` and `share_model` that each real site allows."""
    patients: int | None = None
    """The number of patients, in a simulation whose data names them."""
    patients_by_client: dict[str, int] = Field(default_factory=dict)
    one_class_clients: tuple[str, ...] = ()
    """The clients whose training images are all of one class."""
    leaks: Leaks = Leaks()

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def rounds(self) -> int:
        return sum(phase.rounds for phase in self.phases)

    @property
    def clients_per_round(self) -> int:
        return self.job.clients_per_round

    def names(self, role: Role) -> tuple[str, ...]:
        return tuple(name for name, spec in self.tensors.items() if spec.role == role)

    @property
    def has_validation(self) -> bool:
        return any(sizes.n_val for sizes in (self.server, *self.split_sizes.values()))

    @property
    def has_personal_models(self) -> bool:
        kinds = {self.tensors[name].kind for name in self.names("private")}
        return self.has_client_models or bool(kinds - {"statistic"})

    @property
    def uses_aggregator(self) -> bool:
        """Whether some phase has a weight that every client sends."""
        weights = {name for name in self.names("shared") if self.tensors[name].kind != "statistic"}
        averaging = [phase for phase in self.phases if phase.trains and not phase.on_server]
        return any(weights.intersection(*phase.sends.values()) for phase in averaging)

    @property
    def privacy_unit(self) -> str:
        units = {self.job.unit_name(budget.unit) for budget in self.budgets.values()}
        return " or ".join(sorted(units))

    @property
    def sites_with_noised_scores(self) -> list[str]:
        return [site for site, limit in self.limits.items() if not limit.exact_scores]

    def phase_at(self, server_round: int) -> tuple[PhasePlan, int]:
        """Return a round's phase and its number in that phase. The last takes any later round."""
        for phase in self.phases[:-1]:
            if server_round <= phase.rounds:
                return phase, server_round
            server_round -= phase.rounds
        return self.phases[-1], server_round

    def sample(self, server_round: int) -> list[str]:
        """List the parties that train in a round."""
        phase = self.phase_at(server_round)[0]
        if phase.pooled:
            return [POOL]
        if phase.on_server:
            return []
        return sorted(self.split_sizes) if phase.everyone else self.job.sample(server_round)

    def download_bytes(self, server_round: int, client: str) -> int:
        """Count the bytes of the tensors that a client receives in one message of a round."""
        names = self.phase_at(server_round)[0].receives.get(client, self.names("shared"))
        return 4 * sum(math.prod(self.tensors[name].shape) for name in names)

    def weight(self, client: str) -> int:
        """Return the weight that a client has in a mean."""
        return 1 if self.equal_weights else self.training_images(client)

    def training_images(self, client: str) -> int:
        if client == POOL:
            return sum(sizes.n_train for sizes in self.split_sizes.values())
        return self.split_sizes[client].n_train

    def round_info(self, server_round: int) -> RoundInfo:
        phase = self.phase_at(server_round)[0]
        final = server_round == self.rounds and not self.chooses_round
        return RoundInfo(round=server_round, phase=phase.name, final=final)

    def ending_at(self, server_round: int) -> Self | None:
        """Return the plan that ends at this round, or None if no value of `rounds` gives one."""
        *earlier, last = self.phases
        change = server_round - self.rounds
        leaves_no_round = min(last.rounds, self.settings.rounds) + change < 1
        if last.scheduled or self.settings.epsilon or leaves_no_round:
            return None
        settings = self.settings.model_copy(update={"rounds": self.settings.rounds + change})
        phases = (*earlier, last.model_copy(update={"rounds": last.rounds + change}))
        job = self.job.model_copy(update={"settings": settings})
        return self.model_copy(update={"job": job, "phases": phases})

    def cut_at(self, server_round: int) -> Self:
        """Return a plan with the same settings, as though this round were the last."""
        phase, round_in_phase = self.phase_at(server_round)
        earlier = self.phases[: self.phases.index(phase)]
        phases = (*earlier, phase.model_copy(update={"rounds": round_in_phase}))
        return self.model_copy(update={"phases": phases, "chooses_round": False})

    def evaluates(self, server_round: int) -> bool:
        """Say whether a round is evaluated. The last round of each phase always is."""
        phase, round_in_phase = self.phase_at(server_round)
        return round_in_phase == phase.rounds or server_round % self.settings.eval_every == 0

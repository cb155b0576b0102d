"""What a run will do, as plain data that the server and the clients can read."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from fl_sim.protocol.privacy import Budget, Limit, Noise, NoisedSizes, NoisedTables, Unit
from fl_sim.protocol.record import Record, stored_as
from fl_sim.settings.fields import LOCAL_DEFAULTS, Settings
from fl_sim.settings.identity import identity
from fl_sim.settings.values import is_weights_file
from fl_sim.utils.seeds import derive_rng

RUN_FORMAT = 2
SERVER = ""
"""The name under which the server holds images. No client can have it."""
POOL = "(pooled)"
"""The one party that trains under `scope` pooled, on every client's training images."""

Solving = Literal["statistics", "losses"]
Role = Literal["shared", "private", "frozen"]


class Job(Record):
    """All that a client needs in order to build the run's model and to train it."""

    run_id: str
    settings: Settings
    classes: tuple[str, ...]
    clients: tuple[str, ...]
    image_size: int
    method_root: str = ""
    """The folder from which a user's own method is imported, in simulation."""
    method_code: str = ""
    """A hash of that method. Release 0.1.0 kept none."""
    model_root: str = ""
    model_code: str = ""
    """The same two, for a user's own network."""
    noise: dict[str, Noise] = Field(default_factory=dict)
    """Under `epsilon`, each client's multiplier for gradients. A real site checks its own."""
    sizes: dict[str, NoisedSizes] = Field(default_factory=dict)
    """Those of the real sites that have a privacy limit, as they were when the run was planned."""
    whole_noise: tuple[str, ...] = ()
    """The sites that add all of a closed-form head's noise themselves, even under masks."""

    def portable(self) -> Self:
        """Without any path of this machine, for real sites and exported models."""
        job = self.with_files_in(Path())
        held = "held by the server" if self.settings.server_data else ""
        settings = job.settings.model_copy(update=LOCAL_DEFAULTS | {"server_data": held})
        own = dict.fromkeys(("method_root", "method_code", "model_root"), "")
        return job.model_copy(update={"settings": settings, **own})

    def terms(self) -> dict[str, Any]:
        """What makes it the run that it is, for a site to approve or to sign."""
        named = (self.settings.weights, *self.settings.method_args.values())
        files = [Path(one).name for one in named if is_weights_file(one)]
        data = {"classes": self.classes, "side": self.image_size, "sites": sorted(self.clients)}
        terms = {"settings": identity(self.settings), "files": files, **data}
        if self.sizes or self.whole_noise:  # a run of release 0.2.0 keeps its terms
            terms["limits"] = self.model_dump(mode="json", include={"sizes", "whole_noise"})
        return terms

    @property
    def clients_per_round(self) -> int:
        if self.settings.scope == "pooled":
            return 1
        share = 1 if self.settings.scope == "alone" else self.settings.fraction
        return max(1, round(share * len(self.clients)))

    def sample(self, server_round: int) -> list[str]:
        """Draw a round's clients. No method affects it, so all see the same clients for a seed."""
        names = sorted(self.clients)
        rng = derive_rng(self.settings.seed, "sample", server_round)
        return [names[i] for i in sorted(rng.permutation(len(names))[: self.clients_per_round])]

    def stores_state(self, phase_trains: bool) -> bool:
        """Say whether clients store their private tensors after a round.

        They do not while they only send statistics, since those tensors are yet to be solved for.
        """
        return phase_trains or self.settings.scope == "alone"

    def with_files_in(self, folder: Path) -> Self:
        """With each weights file looked for, under its own name, in `folder`."""

        def moved(value: object) -> object:
            return str(folder / Path(str(value)).name) if is_weights_file(value) else value

        arguments = {name: moved(value) for name, value in self.settings.method_args.items()}
        update = {"weights": moved(self.settings.weights), "method_args": arguments}
        return self.model_copy(update={"settings": self.settings.model_copy(update=update)})


class SplitSizes(Record):
    """How many images a client has."""

    n_train: int = Field(default=0, ge=0)
    n_val: int = Field(default=0, ge=0)
    n_test: int = Field(default=0, ge=0)
    n_patients: int = Field(default=0, ge=0)
    """Of the training images. It is told only under `epsilon`, where it sets the sampling rate."""
    class_counts: dict[int, int] = Field(default_factory=dict)
    """By label. Known in simulation only: real sites do not disclose it."""

    @classmethod
    def from_noised(cls, sizes: NoisedSizes, unit: Unit) -> Self:
        """Count each unit as one image, since a site with a limit counts only units."""
        patients = sizes.train if unit == "patient" else 0
        return cls(n_train=sizes.train, n_val=sizes.val, n_test=sizes.test, n_patients=patients)

    @property
    def training_units(self) -> int:
        return self.n_patients or self.n_train


class Offer(Record):
    """A site's key for one run's masks, signed by its own lasting key."""

    signer: str = Field(pattern="^[0-9a-f]{64}$")
    key: str = Field(pattern="^[0-9a-f]{64}$")
    signature: str = Field(pattern="^[0-9a-f]{128}$")


class TensorSpec(Record):
    shape: tuple[int, ...]
    role: Role
    kind: Literal["parameter", "buffer", "statistic"] = "parameter"
    """A statistic is no part of the weights: a control variate, say."""


class PhasePlan(Record):
    """A stretch of rounds in which the same tensors are trained, by the same parties."""

    name: str
    rounds: int
    on_server: bool = False
    everyone: bool = False
    scheduled: bool = False
    pooled: bool = False
    solves: Solving | None = None
    """Its part in solving for the head, if it does that in place of training."""
    # By client. Empty means every shared tensor, for all of them.
    receives: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    sends: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @property
    def trains(self) -> bool:
        """Whether it changes weights by training. If not, clients send statistics to be summed."""
        return self.solves is None


class Leaks(Record):
    """The test images that have a copy among the training or validation images."""

    indices: tuple[int, ...] = ()
    """In a simulation, their places in the cache."""
    count: int = 0
    """On real sites, how many there are at most, as far as the sites tell."""


class Plan(Record):
    format: int = RUN_FORMAT
    first_format: int = 1
    """The format in which the run began, which tells the defaults that it began with."""
    job: Job
    aggregator_root: str = ""
    aggregator_code: str = ""
    """As a job has them for a user's method. Only the server needs a user's aggregator."""
    split_sizes: dict[str, SplitSizes] = stored_as("holdings")
    server: SplitSizes
    tensors: dict[str, TensorSpec]
    heads: tuple[tuple[str, str], ...] = ()
    """The names of each classifier's weight and bias, if they start in closed form."""
    phases: tuple[PhasePlan, ...]
    fingerprints: dict[str, str]
    """Of the data, the split and the weights, by content, so that a resumed run may move."""
    stored_size: tuple[int, int]
    """The height and width at which the cache holds the clients' images."""
    device: str
    activation_bytes: int = 0
    """Roughly what one image leaves in memory on its way through the model."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Unlike notes, they bear on the result, and go wherever it goes."""
    own_loop: bool = False
    """Whether a user's ServerApp drives the rounds. It may alter weights, so none can resume."""
    equal_weights: bool = False
    chooses_round: bool = False
    """If so, no round is known to be the reported one until the run is over."""
    budgets: dict[str, Budget] = Field(default_factory=dict)
    limits: dict[str, Limit] = Field(default_factory=dict)
    """The terms of each real site whose policy has `epsilon`."""
    patients: int | None = None
    """In a simulation whose data names them, their number."""
    one_class_clients: tuple[str, ...] = ()
    """Those whose training images are all of one class."""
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
        return any(held.n_val for held in (self.server, *self.split_sizes.values()))

    @property
    def has_personal_models(self) -> bool:
        return any(self.tensors[name].kind != "statistic" for name in self.names("private"))

    @property
    def uses_aggregator(self) -> bool:
        """Whether some phase has a weight that every client sends."""
        weights = {name for name in self.names("shared") if self.tensors[name].kind != "statistic"}
        averaging = [phase for phase in self.phases if phase.trains and not phase.on_server]
        return any(weights.intersection(*phase.sends.values()) for phase in averaging)

    @property
    def privacy_unit(self) -> str:
        return " or ".join(sorted({one.unit for one in self.budgets.values()}))

    @property
    def sites_with_noised_scores(self) -> list[str]:
        return [site for site, limit in self.limits.items() if not limit.exact_scores]

    def phase_at(self, server_round: int) -> tuple[PhasePlan, int]:
        """The round's phase, and its number within it. The last phase takes any later round."""
        for phase in self.phases[:-1]:
            if server_round <= phase.rounds:
                return phase, server_round
            server_round -= phase.rounds
        return self.phases[-1], server_round

    def sample(self, server_round: int) -> list[str]:
        """List the parties that train in a round."""
        phase = self.phase_at(server_round)[0]
        if phase.on_server or phase.pooled:
            return [POOL] if phase.pooled else []
        return sorted(self.split_sizes) if phase.everyone else self.job.sample(server_round)

    def weight(self, client: str) -> int:
        """What a client counts for in a mean."""
        return 1 if self.equal_weights else self.training_images(client)

    def training_images(self, client: str) -> int:
        held = self.split_sizes.values() if client == POOL else [self.split_sizes[client]]
        return sum(one.n_train for one in held)

    def round_info(self, server_round: int) -> "RoundInfo":
        phase = self.phase_at(server_round)[0]
        final = server_round == self.rounds and not self.chooses_round
        return RoundInfo(round=server_round, phase=phase.name, final=final)

    def ending_at(self, server_round: int) -> Self | None:
        """The plan whose last round that is, if another `rounds` gives one."""
        *earlier, last = self.phases
        change = server_round - self.rounds
        if (
            last.scheduled
            or self.settings.epsilon
            or min(last.rounds, self.settings.rounds) + change < 1
        ):
            return None
        settings = self.settings.model_copy(update={"rounds": self.settings.rounds + change})
        phases = (*earlier, last.model_copy(update={"rounds": last.rounds + change}))
        job = self.job.model_copy(update={"settings": settings})
        return self.model_copy(update={"job": job, "phases": phases})

    def cut_at(self, server_round: int) -> Self:
        """With the same settings, as though that round were the last."""
        phase, number = self.phase_at(server_round)
        phases = (
            *self.phases[: self.phases.index(phase)],
            phase.model_copy(update={"rounds": number}),
        )
        return self.model_copy(update={"phases": phases, "chooses_round": False})

    def evaluates(self, server_round: int) -> bool:
        phase, number = self.phase_at(server_round)
        return number == phase.rounds or server_round % self.settings.eval_every == 0


class RoundInfo(Record):
    """When a piece of work happens."""

    round: int
    phase: str
    final: bool = False


Scores = Annotated[dict[str, float | None], Field(max_length=64)]
"""The values of a task's metrics on one split of one client. An undefined one is None."""


class Evaluation(Record):
    test: Scores | None = None
    val: Scores | None = None
    observed: dict[str, list[float]] = Field(default_factory=dict)
    """Statistics of the method's own, over all the test images and never of one."""
    warning: str = Field(default="", max_length=500)
    sums: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By split: the objective's sums, packed, from which scores over several clients follow."""
    noised: dict[str, NoisedTables] = Field(default_factory=dict)
    """By split: what a site with a privacy limit sends in the place of all the above."""

"""Phases: stretches of rounds that train the same tensors."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Self

from torch import nn

from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import Solving
from fl_sim.settings.fields import Settings
from fl_sim.training.context import TrainingContext
from fl_sim.training.data_loader import BatchLoader
from fl_sim.training.feature_cache import FeatureCache
from fl_sim.training.trainer import Trainer

Work = Callable[[nn.Module, Trainer], None]
ByClient = Callable[[str], Collection[str]]


@dataclass(frozen=True)
class Outline:
    """What a method's hooks are told of a run.

    Attributes:
        rounds: The setting `rounds`.
        clients: The clients' names.
        classes: The names of the model's outputs.
        image_size: The height and width of the model's input, in pixels.
        settings: The run's settings, as attributes such as `settings.batch_size`.
    """

    rounds: int
    clients: tuple[str, ...]
    classes: tuple[str, ...]
    image_size: int
    settings: Settings

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.settings.rounds, job.clients, job.classes, job.image_size, job.settings)


@dataclass(frozen=True)
class Phase:
    """A stretch of rounds that train the same tensors, as `Method.plan_phases` returns them.

    Attributes:
        name: A name that no other phase of the run has.
        rounds: The number of rounds, at least 1.
        train: A function of `(model, trainer)` that trains one client for one round. By default,
            the method's `train`.
        sends: A function from a client's name to the names of the shared tensors that it uploads.
            `Trainer.fit` leaves the other shared tensors as they are. By default, all are sent.
        receives: A function from a client's name to the names of the shared tensors that it gets.
            The others have their initial values. By default, it gets all.
        everyone: Whether every client trains in every round, whatever `fraction` is.
    """

    name: str
    rounds: int
    train: Work | None = None
    _: KW_ONLY
    sends: ByClient | None = None
    receives: ByClient | None = None
    everyone: bool = False


@dataclass(frozen=True, kw_only=True)
class InternalPhase(Phase):
    """Internal: a phase as `ModelRunner` runs it. Each `str` argument is a client's name."""

    train: Work
    personalize: Work | None = None
    route: Callable[[str], None] | None = None
    """A function that selects what the model computes for a client, and changes no tensor."""
    feature_cache: Callable[[str], FeatureCache | None] | None = None
    observe: Callable[[str, BatchLoader], dict[str, list[float]]] | None = None
    """A function that summarizes the model's behaviour on the test images, for the report."""
    on_server: bool = False
    scheduled: bool = False
    """Whether a round depends on the number of rounds, so that a run cannot be extended."""
    notice: str = ""
    solves: Solving | None = None
    collect: Callable[[nn.Module, TrainingContext], None] | None = None
    """If given, it replaces `train`, and computes statistics for the server to sum."""
    fits_head: bool = False
    """Whether it only trains the head. A closed-form head replaces it, and keeps its cache."""

    @property
    def trains(self) -> bool:
        return self.collect is None

"""Phases: stretches of rounds that train the same tensors."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Self

from torch import nn

from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import Solving
from fl_sim.settings.fields import Settings
from fl_sim.training.context import TrainingContext
from fl_sim.training.data_loader import BatchLoader, FeatureCache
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
    name: str
    rounds: int
    train: Work | None = None
    """By default, the method's own."""
    _: KW_ONLY
    sends: ByClient | None = None
    """From a client's name to the shared tensors that it trains and uploads; by default, all."""
    receives: ByClient | None = None
    """Likewise, those that it gets. The others have their initial values."""
    everyone: bool = False
    """Every client trains in every round, whatever `fraction` is."""


@dataclass(frozen=True, kw_only=True)
class InternalPhase(Phase):
    """Internal: a phase as the workbench runs it. Each `str` argument is a client's name."""

    train: Work
    personalize: Work | None = None
    route: Callable[[str], None] | None = None
    """Sets what the model computes for a client, without changing a tensor."""
    feature_cache: Callable[[str], FeatureCache | None] | None = None
    observe: Callable[[str, BatchLoader], dict[str, list[float]]] | None = None
    on_server: bool = False
    scheduled: bool = False
    """What a round does depends on how many there are, so a run cannot be extended."""
    notice: str = ""
    solves: Solving | None = None
    collect: Callable[[nn.Module, TrainingContext], None] | None = None
    """If given, it replaces `train`, and computes statistics for the server to sum."""
    fits_head: bool = False
    """It does nothing else, so a closed-form head takes its place, with its route and reuse."""

    @property
    def trains(self) -> bool:
        return self.collect is None

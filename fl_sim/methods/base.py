"""What a method is."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from fl_sim.methods.feed import Feed, Reuse
from fl_sim.methods.trainer import Trainer
from fl_sim.plan import Job


@dataclass(frozen=True)
class Phase:
    """Internal: rounds that train the same tensors. Each `str` argument is a client's name."""

    name: str
    rounds: int
    train: Callable[[nn.Module, Trainer], None]
    personalize: Callable[[nn.Module, Trainer], None] | None = None
    route: Callable[[str], None] | None = None
    """Sets what the model computes for a client, without changing a tensor."""
    receives: Callable[[str], set[str]] | None = None
    sends: Callable[[str], set[str]] | None = None
    """Like `receives`, it narrows the shared tensors, and can never add to them."""
    reuse: Callable[[str], Reuse | None] | None = None
    observe: Callable[[str, Feed], dict[str, list[float]]] | None = None
    on_server: bool = False
    everyone: bool = False
    """Every client trains in every round, whatever `fraction` is."""
    scheduled: bool = False
    """What a round does depends on how many there are, so a run cannot be extended."""
    notice: str = ""


@dataclass(frozen=True)
class Method:
    """The base of every method. With nothing overridden, it is FedAvg.

    A subclass is a frozen dataclass, and its fields are its `method-args`. It keeps no state:
    whatever must survive a round is a parameter or a buffer of the model. It never loads, saves
    or sends a tensor, so it cannot leak one.
    """

    def build(self, model: nn.Module) -> nn.Module:
        """Add to the timm network, or wrap it."""
        return model

    def private(self, model: nn.Module) -> set[str]:
        """The tensors that stay on the client."""
        return set()

    def frozen(self, model: nn.Module) -> set[str]:
        """The tensors that keep their initial values and are never sent. The rest are shared."""
        return set()

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        """One round on one client."""
        trainer.fit(model)

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        """Change a throwaway copy of the client's model into the one that is evaluated."""

    # Internal from here on: hooks for the built-in methods that have phases.

    _defaults: ClassVar[Mapping[str, Any]] = {}

    def _assemble(self, network: nn.Module, job: Job, pretrained: bool) -> nn.Module:
        return self.build(network)

    def _initialize(self, model: nn.Module) -> None:
        """Set shared tensors' first values. The server alone does this."""

    def _doubt(self, model: nn.Module) -> str:
        """Why a client's trained model may not be what the method promises."""
        return ""

    def _remarks(self, given: Collection[str]) -> list[str]:
        """What to say of the `method-args` that were given."""
        return []

    def _weight_sources(self, job: Job) -> list[tuple[str, str]]:
        """The `weights` and `model` of each pretrained network that clients must fetch."""
        return [(job.settings.weights, job.settings.model)] if job.settings.weights else []

    def _phases(self, model: nn.Module, job: Job) -> list[Phase]:
        personalizes = type(self).personalize is not Method.personalize
        return [
            Phase(
                "train", job.settings.rounds, self.train, self.personalize if personalizes else None
            )
        ]

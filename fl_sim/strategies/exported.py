"""The strategies that users put in their own ServerApp.

They carry real arrays, one client to a message, so that Flower's wrappers act on true weights.
"""

from pathlib import Path
from typing import Any, ClassVar

from flwr.app import ArrayRecord

from fl_sim.basics.errors import InputError
from fl_sim.config import normalize
from fl_sim.messages import Wire
from fl_sim.runs.folder import RunFolder, exclusive
from fl_sim.strategies.federated import FederatedStrategy
from fl_sim.strategies.rosters import SimulatedRoster


class _Exported(FederatedStrategy):
    _method: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        """Takes the settings of `fl_sim.run`, apart from `method`."""
        from fl_sim.runs.planning import plan_simulation  # PyTorch loads only when it is needed
        from fl_sim.runs.resuming import open_run

        if "method" in settings:
            raise InputError(f"{type(self).__name__} takes no `method`: it is {self._method}.")
        prepared = plan_simulation(normalize({**settings, "method": self._method}, Path.cwd()))
        folder = RunFolder(Path(prepared.plan.settings.out))
        if folder.has_progress():
            raise InputError(
                f"{folder.path} holds a run whose state would be overwritten. Choose another `out`."
            )
        with exclusive(folder.path):
            plan = open_run(prepared.plan, prepared.data, prepared.initial, folder)
        super().__init__(plan, folder, Wire(), SimulatedRoster(batched=False), {})
        self.initial_arrays: ArrayRecord = self._wire.pack(prepared.initial)
        """The shared tensors' first values, for `start`."""
        self.num_rounds: int = plan.rounds
        """The rounds of all the method's phases together, for `start`."""


class FedAvg(_Exported):
    """One model, averaged."""

    _method = "fedavg"


class FedPerfix(_Exported):
    """A shared ViT, with private prefix adapters and a private head."""

    _method = "fedperfix"


class APFL(_Exported):
    """A learned mixture of the shared model and a private one."""

    _method = "apfl"


class FedBN(_Exported):
    """Private normalization layers."""

    _method = "fedbn"


class FedRep(_Exported):
    """A shared body and a private head."""

    _method = "fedrep"


class FedBABU(_Exported):
    """A shared body, trained against a fixed head."""

    _method = "fedbabu"


class A2XP(_Exported):
    """An expert prompt for each source domain, mixed by attention."""

    _method = "a2xp"

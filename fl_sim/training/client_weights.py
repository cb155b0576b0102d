"""The tensors of one model, into which each client's values are loaded in turn."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor, nn

from fl_sim.io.tensors import Tensors
from fl_sim.models.layers import tensors_of
from fl_sim.models.snapshots import Snapshot
from fl_sim.protocol.plan import Role, TensorSpec
from fl_sim.training.phases import InternalPhase


class ClientWeights:
    """The loader of clients' tensors into one model.

    It skips the copies that it knows to be in place, since most clients load the same values.
    `implied` maps the loaded tensors to the values that follow from them for other tensors.
    """

    def __init__(
        self,
        model: nn.Module,
        specs: dict[str, TensorSpec],
        initial: dict[str, Tensor],
        implied: Callable[[Tensors], Tensors],
    ) -> None:
        self.specs = specs
        self.tensors = tensors_of(model)
        self._model = model
        self._initial = initial
        self._implied = implied
        self._snapshot: Snapshot | None = None
        self._loaded: tuple[Tensors, Tensors] = {}, {}
        self._shared_in_place: Tensors | None = None
        self._frozen_in_place = True
        for name in self.names("frozen"):
            self.tensors[name].requires_grad_(False)

    def guard_against_changes(self) -> None:
        """Restore the whole model before each load, since a user's method may change anything."""
        self._snapshot = Snapshot(self._model)

    @property
    def is_guarded(self) -> bool:
        return self._snapshot is not None

    def names(self, role: Role) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.role == role]

    def weight_names(self, role: Role) -> list[str]:
        return [name for name in self.names(role) if self.specs[name].kind != "statistic"]

    def sent_by(self, client: str, phase: InternalPhase) -> list[str]:
        sent = phase.sends(client) if phase.sends else self.specs
        return [name for name in self.names("shared") if name in sent]

    def received_by(self, client: str, phase: InternalPhase) -> list[str]:
        received = phase.receives(client) if phase.receives else self.specs
        return [name for name in self.names("shared") if name in received]

    def load(self, shared: Tensors, private: Tensors) -> None:
        """Put a client's model in place. A tensor that is not given gets its initial value."""
        if self._snapshot:
            self._snapshot.restore()
            # Evaluating leaves parameters alone, but a `forward` may write to any buffer.
            buffers = [name for name, spec in self.specs.items() if spec.kind != "parameter"]
            self._fill(buffers, shared)
        if shared is not self._shared_in_place:
            self._fill(self.names("shared"), shared)
        if not self._frozen_in_place:
            self._fill(self.names("frozen"), {})
        self._fill(self.names("private"), private)
        given = {**private, **shared}
        implied = self._implied(given)
        self._fill([name for name in implied if name not in given], implied)
        self._shared_in_place = shared
        self._frozen_in_place = True
        self._loaded = shared, private

    def reload(self) -> None:
        """Undo any training since the last `load`."""
        self.load(*self._loaded)

    def mark_changed(self, frozen_too: bool) -> None:
        """Note that the model is about to be trained, so the next load must copy again."""
        self._shared_in_place = None
        if frozen_too or self.is_guarded:
            self._frozen_in_place = False

    def release_tensors(self) -> None:
        """Drop the references to the loaded tensors, because NFS cannot delete a mapped file."""
        self._loaded = {}, {}
        self._shared_in_place = None

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """Give the current values. On a CPU they are views, so use them before the next `load`."""
        # A user's method may have put new tensors in the place of the model's.
        tensors = tensors_of(self._model) if self.is_guarded else self.tensors
        return {name: tensors[name].detach().cpu().numpy() for name in names}

    @torch.no_grad()
    def _fill(self, names: Collection[str], given: Tensors) -> None:
        for name in names:
            values = torch.from_numpy(given[name]) if name in given else self._initial[name]
            self.tensors[name].copy_(values)
            self.tensors[name].grad = None

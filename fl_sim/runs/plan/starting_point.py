"""The weights that a run takes from the model that `init-from` names.

Shared tensors become the server's first ones, and private tensors each client's first state.
Frozen tensors that `weights` would not give are stored in the run's folder.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fl_sim.client.state_store import StateStore
from fl_sim.io.tensors import Tensors, checksum, load_tensors, save_tensors
from fl_sim.methods.registry import create_runner
from fl_sim.models.export_format import WEIGHTS_FILE
from fl_sim.models.layers import personal_copies
from fl_sim.privacy.statement import inherited_privacy
from fl_sim.protocol.plan import Plan, Role
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.earlier_model import EarlierModel
from fl_sim.server.state import State
from fl_sim.training.fingerprints import describe_weights, weights_fingerprint
from fl_sim.training.initial_values import head_names, matching
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.seeds import digest


@dataclass(frozen=True)
class StartingPoint:
    """An earlier model's tensors, sorted by the roles that they have in a new run."""

    earlier: EarlierModel
    runner: ModelRunner
    """The new run's model, at the values that it would have without `init-from`."""

    @cached_property
    def shared(self) -> Tensors:
        return self._matching(self._common, "shared")

    @cached_property
    def frozen(self) -> Tensors:
        """The frozen tensors whose values differ from those that every client can build."""
        taken = self._matching(self._common, "frozen")
        built = self.runner.weights.read(taken)
        return {name: one for name, one in taken.items() if not np.array_equal(one, built[name])}

    def private(self, client: str) -> Tensors:
        """Return what a simulated client starts from. A real site reads its own earlier state."""
        plan = self.earlier.plan
        if plan is None:
            return self._matching(self._common, "private")
        if plan.settings.federation or client not in plan.split_sizes:
            return {}
        return self._matching(self._folder.tensors_of(self._state, client), "private")

    @property
    def fingerprint(self) -> str:
        return digest(self.earlier.ancestors[-1].model_dump(), checksum(self._common))

    def save(self, folder: RunFolder, plan: Plan) -> None:
        """Write the files that the workers of a new run start from."""
        if self.frozen:
            save_tensors(folder.frozen_file, self.frozen)
        for client in () if plan.settings.federation else plan.job.clients:
            private = self.private(client)
            if private:
                StateStore(folder.client(client), plan.job.run_id).save(0, private)

    def check(self) -> None:
        """Raise an InputError if the new run would drop or misplace what was learned."""
        job, plan = self.runner.job, self.earlier.plan
        specs, heads = self.runner.weights.specs, head_names(self.runner)
        unplaced = [
            name
            for name, tensor in self._common.items()
            if name not in specs or (specs[name].shape != tensor.shape and name not in heads)
        ]
        earlier = f"{self.earlier.settings.method} on {self.earlier.settings.model}"
        if unplaced:
            raise InputError(
                f"{self.earlier.path} is {earlier}, and this run's model has no place for its "
                f"{listing(unplaced, most=3)}. Leave out the method, the model, their arguments "
                "and the image size, to keep those that it has."
            )
        has_part_for_each = any(phase.route for phase in self.runner.phases.values())
        if has_part_for_each and not (plan and plan.job.clients == job.clients):
            raise InputError(
                f"{job.settings.method} has a part for each client, so it starts only from a run "
                "with the same clients."
            )
        if self.frozen and job.settings.federation:
            raise InputError(
                f"{job.settings.method} freezes {listing(self.frozen, most=3)}, which {earlier} "
                "had changed, and a real site takes frozen tensors only from `weights`."
            )

    def warnings(self) -> Iterator[str]:
        job, classes = self.runner.job, self.earlier.classes
        if classes != job.classes:
            yield (
                f"the classes were {listing(classes)}, and are now {listing(job.classes)}, so the "
                "classifier starts afresh. To keep it, give the earlier ones as `classes`."
            )
        is_weakened = any(one.has_noise != bool(job.settings.epsilon) for one in job.ancestors)
        if is_weakened:
            sentence = inherited_privacy(job)
            yield sentence[0].lower() + sentence[1:]

    def notes(self) -> Iterator[str]:
        job, plan, weights = self.runner.job, self.earlier.plan, self.runner.weights
        ancestor = self.earlier.ancestors[-1]
        yield f"it starts from round {ancestor.round} of {ancestor.method}, in {self.earlier.path}."
        earlier_names = plan.tensors if plan else self._common
        fresh = [name for name in weights.weight_names("shared") if name not in self.shared]
        fresh += [name for name in weights.weight_names("private") if name not in earlier_names]
        if fresh:
            yield f"the earlier model gives no value for {listing(fresh, most=3)}."
        if plan and weights.weight_names("private"):
            is_same_place = bool(plan.settings.federation) == bool(job.settings.federation)
            new = [
                name for name in job.clients if name not in plan.split_sizes or not is_same_place
            ]
            if new:
                yield f"the private weights of {listing(new)} start afresh, since they are new."

    def _matching(self, source: Tensors, role: Role) -> Tensors:
        return matching(source, self.earlier.classes, self.runner, role)

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.earlier.path)

    @cached_property
    def _state(self) -> State:
        return self._folder.reported_state(self._folder.read_state())

    @cached_property
    def _common(self) -> Tensors:
        """The earlier model's weights, apart from those that were each client's own."""
        if self.earlier.plan:
            return self._weights_of_run(self.earlier.plan)
        tensors = load_tensors(self.earlier.path / WEIGHTS_FILE)[0]
        if personal_copies(self.runner.model):  # an export has one model, which both start from
            copies = {f"personal.{name}": tensor for name, tensor in tensors.items()}
            tensors |= {name: copies[name] for name in copies.keys() & self.runner.weights.specs}
        return tensors

    def _weights_of_run(self, plan: Plan) -> Tensors:
        runner = create_runner(plan.job, torch.device("cpu"), speedups=False)
        if weights_fingerprint(runner.method, plan.job) != plan.fingerprints["weights"]:
            raise InputError(
                f"{describe_weights(plan.settings)} have changed since {self.earlier.path} was "
                "run. Restore them, or start from an export."
            )
        runner.weights.load(self._state.shared, {})
        names = [*runner.weights.weight_names("shared"), *runner.weights.weight_names("frozen")]
        tensors = runner.weights.read(names)
        if tensors.keys() <= self.runner.weights.specs.keys():
            return tensors
        # The new model lacks an adapter, which an export would have merged into the weights.
        tensors |= runner.method.merged_tensors(runner.model)
        runner.method.prepare_export(runner.model)
        kept = runner.model.state_dict()
        return {name: tensor for name, tensor in tensors.items() if name in kept}

"""All that the server knows between two rounds. A run folder's checkpoint is this state."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from pydantic import Field

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.record import Record, stored_as
from fl_sim.server.client_models import ClientModels

_MAX_RECORD_CHARACTERS = 2**16
_AGGREGATOR_PREFIX = ".rule/"  # no tensor of a model starts with a dot

CHOSEN = "chosen"
"""The retained round whose models a run reports and exports, in place of its last round's."""


class UpdateSize(Record):
    """How far a client moved the shared weights in one round, and in how many batches."""

    norm: float = stored_as("length")
    batches: int


class RetainedRound(Record):
    """An earlier round that the server and the clients keep, so that the run can go back to it."""

    round: int
    versions: dict[str, int]
    model_versions: dict[str, int] = Field(default_factory=dict)
    notes: dict[str, float] = Field(default_factory=dict)
    """Whatever the retention rule must remember about it, such as its validation score."""


class Result(Record):
    """The final evaluation of a run that stopped early, or that reports an earlier round."""

    round: int
    evaluations: dict[str, Evaluation]
    totals: dict[str, dict[str, str]]
    bytes_down: int


class Checkpoint(Record):
    """The server's state, apart from its tensors."""

    round: int = 0
    versions: dict[str, int] = Field(default_factory=dict)
    """Each client's last accepted round."""
    model_versions: dict[str, int] = Field(default_factory=dict)
    """The round in which an aggregator last gave each client tensors of its own."""
    record: dict[str, Any] = Field(default_factory=dict)
    """The round's line in metrics.jsonl, which is appended only after the commit."""
    earlier_records: tuple[dict[str, Any], ...] = ()
    """The lines just before it, from which a damaged end of that file is rebuilt."""
    evaluations: dict[str, Evaluation] = Field(default_factory=dict)
    totals: dict[str, dict[str, str]] = Field(default_factory=dict)
    """The packed metric state of each split, summed over the clients."""
    final: bool = False
    """Whether the round was evaluated as the run's last."""
    peak_memory: int = 0
    """The most memory that any process took to train a client, in bytes."""
    usual_update: UpdateSize | None = None
    """The largest median update of any round in this phase, against which outliers are judged."""
    retained: dict[str, RetainedRound] = stored_as("pins", default_factory=dict)
    """The rounds that are kept, by the name of the retention rule that keeps each."""
    result: Result | None = None
    reserved: bool = False
    """Whether sites hold budget for this run's id, so that even its first round must resume."""

    def last_records(self) -> list[dict[str, Any]]:
        """Return the latest records, up to this round's, that fit in a commit's small budget."""
        records = [*self.earlier_records, self.record] if self.round else []
        sizes = [len(json.dumps(record)) for record in records]
        while len(records) > 1 and sum(sizes) > _MAX_RECORD_CHARACTERS:
            del records[0], sizes[0]
        return records


@dataclass(frozen=True)
class State:
    """The server's whole state after a round. It is never changed in place."""

    plan: Plan
    shared: Tensors
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    aggregator_states: Mapping[str, Tensors] = field(default_factory=dict)
    """The state of each aggregator, by the group of tensors that it updates."""
    client_models: ClientModels | None = None

    @classmethod
    def from_stored(cls, plan: Plan, tensors: Tensors, note: object) -> Self:
        shared = {}
        aggregator_states: dict[str, dict[str, np.ndarray]] = {}
        for key, tensor in tensors.items():
            if key.startswith(_AGGREGATOR_PREFIX):
                group, _, name = key.removeprefix(_AGGREGATOR_PREFIX).partition("/")
                aggregator_states.setdefault(group, {})[name] = tensor
            else:
                shared[key] = tensor
        return cls(plan, shared, Checkpoint.model_validate(note), aggregator_states)

    def stored_tensors(self) -> Tensors:
        return dict(self.shared) | {
            f"{_AGGREGATOR_PREFIX}{group}/{name}": tensor
            for group, tensors in self.aggregator_states.items()
            for name, tensor in tensors.items()
        }

    @property
    def round(self) -> int:
        return self.checkpoint.round

    @property
    def reports_its_last_round(self) -> bool:
        return self.plan.round_info(self.round).final and CHOSEN not in self.checkpoint.retained

    def retain(self, **notes: float) -> RetainedRound:
        """Describe this round as one to keep."""
        return RetainedRound(
            round=self.round,
            versions=self.checkpoint.versions,
            model_versions=self.checkpoint.model_versions,
            notes=notes,
        )

    def own_tensors(self, client: str) -> Tensors:
        """Open the tensors that an aggregator has given to one client, if it has."""
        version = self.checkpoint.model_versions.get(client)
        return self.client_models.load(client, version) if self.client_models and version else {}

    def shared_for(self, client: str) -> Tensors:
        """Return the shared tensors as one client gets them."""
        own = self.own_tensors(client)
        return {**self.shared, **own} if own else self.shared

    def with_checkpoint(self, **changes: Any) -> Self:
        """Return a copy with these fields of the checkpoint changed."""
        return replace(self, checkpoint=self.checkpoint.model_copy(update=changes))

    def with_record(self, **entries: Any) -> Self:
        """Return a copy with these entries added to the round's line in metrics.jsonl."""
        return self.with_checkpoint(record=self.checkpoint.record | entries)

"""All that the server knows between two rounds. A run folder's checkpoint is this state."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from pydantic import Field

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.plan import Evaluation, Plan
from fl_sim.protocol.record import Record, stored_as

_MOST_RECORD_CHARACTERS = 2**16
_RULE_PREFIX = ".rule/"  # no tensor of a model starts with a dot


CHOSEN = "chosen"
"""The pin whose models a run reports and exports, in place of its last round's."""


class UpdateSize(Record):
    length: float
    batches: int


class RetainedRound(Record):
    """An earlier round that the server and the clients keep, so that the run can go back to it."""

    round: int
    versions: dict[str, int]
    notes: dict[str, float] = Field(default_factory=dict)
    """Whatever the rule that wants it must remember."""


class Result(Record):
    """The final evaluation of a run that a rule ended early, or whose round a rule chose."""

    round: int
    evaluations: dict[str, Evaluation]
    totals: dict[str, dict[str, str]]
    bytes_down: int


class Checkpoint(Record):
    """The state, apart from its tensors."""

    round: int = 0
    versions: dict[str, int] = Field(default_factory=dict)
    """Each client's last accepted round."""
    record: dict[str, Any] = Field(default_factory=dict)
    """The round's line in metrics.jsonl, which is appended only after the commit."""
    earlier_records: tuple[dict[str, Any], ...] = ()
    """The lines just before it, from which a damaged end of that file is rebuilt."""
    evaluations: dict[str, Evaluation] = Field(default_factory=dict)
    totals: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By split: the sum of the evaluations' sums, packed."""
    final: bool = False
    """Whether it was evaluated as a run's last round."""
    peak_memory: int = 0
    """Of any process that trained a client, in bytes."""
    usual_update: UpdateSize | None = None
    """The largest that a typical client's has been in this phase."""
    retained: dict[str, RetainedRound] = stored_as("pins", default_factory=dict)
    """By the name of the rule that wants each."""
    result: Result | None = None
    reserved: bool = False
    """Whether sites hold budget for this run's id, so that even its first round must resume."""

    def last_records(self) -> list[dict[str, Any]]:
        """Those up to this round's, as many as are worth writing with every commit."""
        records = [*self.earlier_records, self.record] if self.round else []
        sizes = [len(json.dumps(record)) for record in records]
        while len(records) > 1 and sum(sizes) > _MOST_RECORD_CHARACTERS:
            del records[0], sizes[0]
        return records


@dataclass(frozen=True)
class State:
    plan: Plan
    shared: Tensors
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    aggregator_states: Mapping[str, Tensors] = field(default_factory=dict)
    """Of the aggregators, by the group of tensors that each combines."""

    @classmethod
    def from_stored(cls, plan: Plan, tensors: Tensors, note: object) -> Self:
        shared = {}
        aggregator_states: dict[str, dict[str, np.ndarray]] = {}
        for key, tensor in tensors.items():
            if key.startswith(_RULE_PREFIX):
                group, _, name = key.removeprefix(_RULE_PREFIX).partition("/")
                aggregator_states.setdefault(group, {})[name] = tensor
            else:
                shared[key] = tensor
        return cls(plan, shared, Checkpoint.model_validate(note), aggregator_states)

    def stored_tensors(self) -> Tensors:
        return dict(self.shared) | {
            f"{_RULE_PREFIX}{group}/{name}": tensor
            for group, tensors in self.aggregator_states.items()
            for name, tensor in tensors.items()
        }

    @property
    def round(self) -> int:
        return self.checkpoint.round

    def retain(self, **notes: float) -> RetainedRound:
        return RetainedRound(round=self.round, versions=self.checkpoint.versions, notes=notes)

    def noting(self, **changes: Any) -> Self:
        return replace(self, checkpoint=self.checkpoint.model_copy(update=changes))

    def recording(self, **entries: Any) -> Self:
        return self.noting(record=self.checkpoint.record | entries)

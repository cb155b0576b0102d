"""Choosing which of an earlier model's tensors a new model can start from."""

from collections.abc import Sequence

from fl_sim.io.tensors import Tensors
from fl_sim.models.layers import classifiers, names_of, personal_copies
from fl_sim.protocol.plan import Role
from fl_sim.training.model_runner import ModelRunner


def head_names(runner: ModelRunner) -> set[str]:
    """Name the tensors of every classifier, including a personal copy's."""
    owners = [runner.model, *personal_copies(runner.model)]
    return names_of(runner.model, [head for owner in owners for head in classifiers(owner)])


def matching(source: Tensors, classes: Sequence[str], runner: ModelRunner, role: Role) -> Tensors:
    """Select the tensors of one role that fit. A head does only if `classes` are the same."""
    weights = runner.weights
    skipped = set() if tuple(classes) == runner.job.classes else head_names(runner)
    return {
        name: source[name]
        for name in weights.weight_names(role)
        if name in source
        and name not in skipped
        and source[name].shape == weights.specs[name].shape
    }

"""Choosing among the candidates on validation images. Nothing here reads a test image's result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.differences import standard_error
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.protocol.plan import SERVER
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.server.totals import summed
from fl_sim.studies.compare.candidates import WITHOUT_NOISE
from fl_sim.studies.sweep.results import Run

# A method that is not here is taken to be less simple than these.
_SIMPLEST_FIRST = (
    *("closed-form", "closed-form with own prior", "linear-probe"),
    *("fedavg", "lora", "fedbn", "fedrep", "fedperfix-prefix-only", "fedperfix"),
)
_TIE = 1e-9


class Validated(Protocol):
    """What the rule needs to know of a candidate."""

    @property
    def validation_score(self) -> float | None: ...

    @property
    def validation_states(self) -> Sequence[MetricState]: ...


V = TypeVar("V", bound=Validated)


def choose(simplest_first: Sequence[V], metric: Metric, errors: float = 1) -> V:
    """Take the simplest candidate that is within so many standard errors of the best.

    The standard error is that of the two candidates' paired difference.
    """
    sign = 1 if metric.higher_is_better else -1
    scores = [sign * (candidate.validation_score or 0) for candidate in simplest_first]
    best = simplest_first[scores.index(max(scores))]
    for candidate, score in zip(simplest_first, scores, strict=True):
        shortfall = max(scores) - score
        if shortfall <= _TIE:
            return candidate
        error = standard_error(metric, best.validation_states, candidate.validation_states)
        if shortfall <= errors * error:
            return candidate
    return best


@dataclass(frozen=True)
class Candidate:
    """A method in one scope, with its run in each of some folds."""

    runs: tuple[Run, ...]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def method(self) -> str:
        return self.first.cell.method

    @property
    def scope(self) -> str:
        return str(self.first.cell.varied["scope"])

    @property
    def name(self) -> str:
        return f"{self.method}, {self.scope}"

    @property
    def is_reference(self) -> bool:
        """Whether it only shows what a private candidate would reach without noise."""
        return self.method.endswith(WITHOUT_NOISE)

    @property
    def status(self) -> str:
        return next((run.status for run in self.runs if run.status != "completed"), "completed")

    @property
    def lost_clients(self) -> int:
        return sum(run.lost_clients for run in self.runs)

    @property
    def simplicity(self) -> tuple[int, bool]:
        """A key that sorts the simpler and cheaper first. Training alone needs no federation."""
        method = self.method.removesuffix(WITHOUT_NOISE)
        rank = _SIMPLEST_FIRST.index(method) if method in _SIMPLEST_FIRST else len(_SIMPLEST_FIRST)
        return rank, self.scope != "alone"

    @cached_property
    def validation_score(self) -> float | None:
        """The mean over the folds of the score that a candidate is chosen by."""
        if self.status != "completed":
            return None
        return mean_of_defined(map(_validation_score, self.runs))

    @cached_property
    def validation_states(self) -> list[MetricState]:
        return [state for run in self.runs for state in _validation_states(run)]

    def in_fold(self, number: int) -> "Candidate":
        return Candidate((self.runs[number],))


def by_candidate(runs: Sequence[Run]) -> list[Candidate]:
    folds: dict[str, list[Run]] = {}
    for run in runs:
        folds.setdefault(Candidate((run,)).name, []).append(run)
    return [Candidate(tuple(own)) for own in folds.values()]


def best_of(candidates: Sequence[Candidate], errors: float) -> Candidate | None:
    """Choose by the rule, among those that have a score and lost the fewest clients."""
    scored = [one for one in candidates if one.validation_score is not None]
    if not scored:
        return None
    fewest = min(one.lost_clients for one in scored)
    eligible = [one for one in scored if one.lost_clients == fewest]
    if errors:
        eligible.sort(key=lambda one: one.simplicity)
    else:  # release 0.2.0 gave a tie to training alone, and then to the earlier candidate
        eligible.sort(key=lambda one: one.scope != "alone")
    return choose(eligible, eligible[0].first.selection_metric, errors)


def _validation_score(run: Run) -> float | None:
    metric = run.selection_metric
    by_party = {
        name: evaluation.val.get(metric.name)
        for name, evaluation in run.state.checkpoint.evaluations.items()
        if evaluation.val
    }
    if metric is AUC:
        # It is taken within clients. Across them, it rewards knowing which classes each one sees.
        weighted = [
            (run.plan.split_sizes[name].n_val, auc)
            for name, auc in by_party.items()
            if name != SERVER and auc is not None
        ]
        if weighted:
            return sum(size * auc for size, auc in weighted) / sum(size for size, _ in weighted)
    one_class = run.plan.one_class_clients
    if one_class and not metric.needs_every_class:
        # On a client with one class, a model that has learnt nothing is always right.
        scores = [score for name, score in by_party.items() if name not in one_class]
        if scores:
            return mean_of_defined(scores)
    score: float | None = run.val_score
    return score


def _validation_states(run: Run) -> list[MetricState]:
    """List each client's validation predictions or, from real sites, the one sum of theirs."""
    by_client = run.results.own_validation if run.results else {}
    if by_client and all(isinstance(state, Predictions) for state in by_client.values()):
        return list(by_client.values())
    total = summed(run.state, "val")
    return [total] if total else []

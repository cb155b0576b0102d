"""The outcome of a comparison: the test scores of the candidates that validation chose."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import LOSS, Metric
from fl_sim.metrics.positive import Positive
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import MetricState
from fl_sim.protocol.plan import Leaks, Plan
from fl_sim.studies.compare import leakage
from fl_sim.studies.compare.folds import gap_over_folds, joined, score_over_folds
from fl_sim.studies.compare.selection import Candidate, best_of
from fl_sim.studies.sweep.results import Run
from fl_sim.tasks.comparison import Comparison
from fl_sim.tasks.registry import score_options
from fl_sim.tasks.task import Task

DEPLOYABLE = ("federated", "alone")

Runs = Sequence[Run]
"""A run for each fold, which need not all be of one candidate. It is empty if there is none."""
Strata = dict[tuple[int, str], MetricState]
"""The test results of each fold on each site."""


@dataclass(frozen=True)
class Outcome:
    """The candidates of a comparison, chosen on validation images and compared on test images."""

    candidates: list[Candidate]
    errors: float = 1
    """The standard errors by which a candidate must beat a simpler one. Release 0.2.0 had 0."""
    kept_winner: str = ""
    """The winner that a stored comparison has named, which stays."""
    _results: dict[Path, EvaluationResults | None] = field(default_factory=dict)

    # Choosing

    @cached_property
    def completed(self) -> list[Candidate]:
        return [one for one in self.candidates if one.status == "completed"]

    def _among(self, scopes: Collection[str], is_reference: bool = False) -> list[Candidate]:
        among = [one for one in self.completed if one.is_reference == is_reference]
        if self.one_class_sites and len(scopes) > 1:  # by itself, such a site learns one answer
            scopes = ["federated"] if any(one.scope == "federated" for one in among) else scopes
        return [one for one in among if one.scope in scopes]

    def best(self, *scopes: str, is_reference: bool = False) -> Candidate | None:
        """Choose a candidate on the validation images of all the folds."""
        among = self._among(scopes, is_reference)
        kept = [one for one in among if one.name == self.kept_winner]
        return kept[0] if kept else best_of(among, self.errors)

    def chosen(self, *scopes: str, is_reference: bool = False) -> Runs:
        """Choose a run inside each fold, so that none has seen its own test patients."""
        if self.folds == 1:
            best = self.best(*scopes, is_reference=is_reference)
            return best.runs if best else ()
        among = self._among(scopes, is_reference)
        by_fold = [
            best_of([one.in_fold(n) for one in among], self.errors) for n in range(self.folds)
        ]
        return [one.first for one in by_fold if one] if all(by_fold) else ()

    @cached_property
    def winner(self) -> Candidate:
        winner = self.best(*DEPLOYABLE)
        assert winner
        return winner

    @cached_property
    def winners(self) -> Runs:
        """Each fold's own winner, whose figures are reported."""
        return self.chosen(*DEPLOYABLE) or self.winner.runs

    @cached_property
    def federated(self) -> Runs:
        return self.chosen("federated")

    @cached_property
    def alone(self) -> Runs:
        """What federating must beat. A site that trains alone sends nothing, so needs no noise."""
        return self.chosen("alone", is_reference=True) or self.chosen("alone")

    @cached_property
    def pooled(self) -> Runs:
        return self.chosen("pooled")

    @cached_property
    def federated_without_noise(self) -> Runs:
        return self.chosen("federated", is_reference=True)

    @property
    def best_shared(self) -> Candidate | None:
        """The best federated candidate that gives all the sites one model."""
        federated = self._among(["federated"])
        shared = [one for one in federated if not one.first.plan.has_personal_models]
        return best_of(shared, self.errors)

    # What all the candidates have in common

    @property
    def folds(self) -> int:
        return len(self.candidates[0].runs)

    @property
    def plans(self) -> list[Plan]:
        """The plan of each fold of any completed candidate, since all have the same splits."""
        return [run.plan for run in self.completed[0].runs] if self.completed else []

    @cached_property
    def one_class_sites(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(site for plan in self.plans for site in plan.one_class_clients))

    @cached_property
    def leaks(self) -> Leaks:
        by_fold = [plan.leaks for plan in self.plans]
        return Leaks(
            indices=tuple(index for leaks in by_fold for index in leaks.indices),
            count=sum(leaks.count for leaks in by_fold),
            unused_patients=any(leaks.unused_patients for leaks in by_fold),
        )

    @property
    def task(self) -> Task:
        return self.winner.first.task

    @property
    def comparison(self) -> Comparison:
        assert self.task.comparison
        return self.task.comparison

    @property
    def sites(self) -> list[str]:
        return list(self.plans[0].split_sizes)

    @cached_property
    def positive(self) -> Positive | None:
        """The `positive` classes, if they are given and the results can be read for them."""
        positive = score_options(self.winner.first.plan.job).positive
        return positive if positive and self._strata(self.winners, is_positive=True) else None

    @cached_property
    def metric(self) -> Metric:
        """The metric that test results are compared on. The AUC stands in for a loss."""
        metric = self.winner.first.selection_metric
        if metric not in (AUC, LOSS):
            return metric
        return AUC.of_class(self.positive.label) if self.positive else AUC

    def reads_positive(self, metric: Metric) -> bool:
        return bool(self.positive and metric in self.positive.metrics)

    # Scoring

    def results_of(self, run: Run) -> EvaluationResults | None:
        """Give one run's results on the test images that were not leaked."""
        if run.folder.path not in self._results:
            results = run.results if run.results and run.results.clients else None
            clean = leakage.without_leaked(results, self.leaks) if results else None
            self._results[run.folder.path] = clean
        return self._results[run.folder.path]

    def results(self, runs: Runs) -> EvaluationResults | None:
        by_fold = list(filter(None, map(self.results_of, runs)))
        return joined(by_fold) if by_fold else None

    def _strata(self, runs: Runs, site: str = "", is_positive: bool = False) -> Strata:
        strata: Strata = {}
        for fold, results in enumerate(map(self.results_of, runs)):
            for name, state in results.clients.items() if results else ():
                own = results.positive_at(name) if results and is_positive else state
                if own and site in ("", name):
                    strata[fold, name] = own
        return strata

    def score(self, runs: Runs, metric: Metric | None = None, site: str = "") -> Estimate | None:
        """Estimate a test score, by default in the metric that is compared."""
        metric = metric or self.metric
        strata = self._strata(runs, site, self.reads_positive(metric))
        return score_over_folds(metric, list(strata.values()), self.folds)

    def gap(self, runs: Runs, others: Runs, site: str = "") -> Estimate | None:
        """Estimate one test score minus another."""
        results = self.results(runs)
        if not results or self.leaks.unused_patients:
            return None
        is_positive = self.reads_positive(self.metric)
        ours, theirs = (
            self._strata(runs, site, is_positive),
            self._strata(others, site, is_positive),
        )
        # On a site with one class, a model that has learnt nothing is always right.
        both = [key for key in ours if key in theirs and key[1] not in self.one_class_sites]
        paired = [ours[key] for key in both], [theirs[key] for key in both]
        gap = gap_over_folds(self.metric, *paired, self.folds)
        if not gap:
            return None
        state = results.clients[site] if site else results.overall
        return leakage.widened(gap, leakage.max_effect(self.leaks, state, self.metric))

    @cached_property
    def learned(self) -> bool:
        return self.beats_chance(self.winners) and not self.leaks.unused_patients

    def beats_chance(self, runs: Runs) -> bool:
        results = self.results(runs)
        metric = self.comparison.metric
        if not results or not self.comparison.beats_chance(list(self._strata(runs).values())):
            return False
        leak_effect = leakage.max_effect(self.leaks, results.overall, metric)
        if not leak_effect and self.folds == 1:
            return True
        score = self.score(runs, metric)
        chance = self.comparison.chance(metric, results.overall)
        return bool(score and score.low - leak_effect > chance)

    @cached_property
    def over_alone(self) -> Estimate | None:
        return self.gap(self.federated, self.alone)

    @cached_property
    def over_pooled(self) -> Estimate | None:
        return self.gap(self.federated, self.pooled)

    @cached_property
    def over_no_noise(self) -> Estimate | None:
        return self.gap(self.federated, self.federated_without_noise)

    @cached_property
    def over_alone_by_site(self) -> dict[str, Estimate | None]:
        return {site: self.gap(self.federated, self.alone, site) for site in self.sites}

"""The outcome of a comparison: the test scores of the candidates that validation chose."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from fl_sim.metrics.auc import AUC, beats_chance
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.differences import difference
from fl_sim.metrics.metric import LOSS, Metric
from fl_sim.metrics.results import EvaluationResults
from fl_sim.protocol.plan import Leaks, Plan
from fl_sim.studies.compare import leakage
from fl_sim.studies.compare.selection import name_of, ranked, validation_score
from fl_sim.studies.sweep.paired import on_the_same_images
from fl_sim.studies.sweep.results import Run
from fl_sim.tasks.classification import Classification


@dataclass(frozen=True)
class Outcome:
    """The candidates of a comparison, ranked on validation images and compared on test images."""

    runs: list[Run]
    """The candidates. At least one is complete, has a validation score, and is not pooled."""

    @cached_property
    def deployable(self) -> list[Run]:
        """The federated and alone candidates, best first."""
        runs = ranked(self.runs, ("federated", "alone"))
        if self.one_class_sites:  # by itself, such a site learns to give one answer
            runs.sort(key=lambda run: run.cell.varied["scope"] == "alone")
        return runs

    @cached_property
    def _plan(self) -> Plan | None:
        """The plan of any completed candidate, since all have the same split."""
        return next((run.plan for run in self.runs if run.status == "completed"), None)

    @property
    def one_class_sites(self) -> tuple[str, ...]:
        return self._plan.one_class_clients if self._plan else ()

    @property
    def leaks(self) -> Leaks:
        return self._plan.leaks if self._plan else Leaks()

    @property
    def best_shared(self) -> Run | None:
        """The best federated candidate that gives all the sites one model."""
        federated = ranked(self.runs, ["federated"])
        return next((run for run in federated if not run.plan.has_personal_models), None)

    @property
    def winner(self) -> Run:
        return self.deployable[0]

    def best(self, scope: str) -> Run | None:
        return next(iter(ranked(self.runs, [scope])), None)

    @property
    def metric(self) -> Metric:
        """The metric that test results are compared on. The AUC stands in for a loss."""
        metric = self.winner.selection_metric
        return AUC if metric is LOSS else metric

    @property
    def task(self) -> Classification:
        return cast(Classification, self.winner.task)

    @property
    def sites(self) -> list[str]:
        return list(self.winner.plan.split_sizes)

    @cached_property
    def learned(self) -> bool:
        return self.beats_chance(self.winner) and not self.leaks.unused_patients

    def beats_chance(self, run: Run | None) -> bool:
        results = self.results(run)
        if not results or not beats_chance(*results.clients.values()):
            return False
        leak_effect = leakage.max_effect(self.leaks, results.overall, AUC)
        if not leak_effect:
            return True
        auc = self.score(run, AUC)
        return bool(auc and auc.low - leak_effect > 50)

    def results(self, run: Run | None, site: str = "") -> EvaluationResults | None:
        """Give a run's results on the test images that were not leaked, or on one site's."""
        results = self._results_without_leaks.get(name_of(run)) if run else None
        if not (results and site):
            return results
        state = results.clients.get(site)
        return EvaluationResults(results.classes, state, {site: state}) if state else None

    @cached_property
    def _results_without_leaks(self) -> dict[str, EvaluationResults | None]:
        return {
            name_of(run): leakage.without_leaked(run.results, self.leaks)
            for run in self.runs
            if run.results and run.results.clients
        }

    def score(
        self, run: Run | None, metric: Metric | None = None, site: str = ""
    ) -> Estimate | None:
        """Estimate a run's test score, by default in the metric that is compared."""
        results = self.results(run, site)
        return (metric or self.metric).estimate(*results.clients.values()) if results else None

    def gap(self, run: Run | None, other: Run | None, site: str = "") -> Estimate | None:
        """Estimate one run's test score minus another's."""
        ours, theirs = self.results(run, site), self.results(other, site)
        if not (ours and theirs) or self.leaks.unused_patients:
            return None
        # On a site with one class, a model that has learnt nothing is always right.
        paired = on_the_same_images(ours, theirs, apart_from=self.one_class_sites)
        gap = difference(self.metric, *paired) if paired[0] else None
        if not gap:
            return None
        return leakage.widened(gap, leakage.max_effect(self.leaks, ours.overall, self.metric))

    @cached_property
    def over_alone(self) -> Estimate | None:
        return self.gap(self.best("federated"), self.best("alone"))

    @cached_property
    def over_pooled(self) -> Estimate | None:
        return self.gap(self.best("federated"), self.best("pooled"))

    @cached_property
    def over_runner_up(self) -> Estimate | None:
        return self.gap(self.winner, next(iter(self.deployable[1:]), None))

    @cached_property
    def over_alone_by_site(self) -> dict[str, Estimate | None]:
        pair = self.best("federated"), self.best("alone")
        return {site: self.gap(*pair, site) for site in self.sites}

    def as_json(self) -> dict[str, Any]:
        return {
            "winner": name_of(self.winner),
            "learned": self.learned,
            "score": self.metric.name,
            "federated_minus_alone": self.over_alone,
            "federated_minus_pooled": self.over_pooled,
            "federated_minus_alone_by_client": self.over_alone_by_site,
            "candidates": {
                name_of(run): {
                    "folder": f"candidates/{run.cell.folder}",
                    "status": run.status,
                    "validation": validation_score(run) if run.status == "completed" else None,
                    "test": self.score(run),
                }
                for run in self.runs
            },
        }

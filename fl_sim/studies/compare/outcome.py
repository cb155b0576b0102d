"""What the test images say of the candidates that validation chose."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fl_sim.metrics.auc import beats_chance
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.differences import difference
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.state import EvaluationResults
from fl_sim.protocol.plan import Leaks, Plan
from fl_sim.studies.compare import leakage
from fl_sim.studies.compare.selection import name_of, ranked, validation_score
from fl_sim.studies.sweep.paired import on_the_same_images
from fl_sim.studies.sweep.results import Run
from fl_sim.tasks.classification import Classification
from fl_sim.tasks.registry import task_for


@dataclass(frozen=True)
class Outcome:
    runs: list[Run]
    """At least one is complete, with a validation score, and is not pooled."""

    @cached_property
    def deployable(self) -> list[Run]:
        runs = ranked(self.runs, ("federated", "alone"))
        if self.one_class_sites:  # by itself, such a site learns to give one answer
            runs.sort(key=lambda run: run.cell.varied["scope"] == "alone")
        return runs

    @cached_property
    def _plan(self) -> Plan | None:
        """That of any candidate, since all have the same split."""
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
    def score_name(self) -> str:
        name = self.winner.plan.settings.select_by.replace("-", "_")
        return "auc" if name == "loss" else name

    @property
    def task(self) -> Classification:
        task = task_for(self.winner.plan.settings)
        assert isinstance(task, Classification)
        return task

    def metric(self, name: str = "") -> Metric:
        """Find a metric by its name. By default, it is the one that the candidates compete on."""
        return next(one for one in self.task.metrics if one.name == (name or self.score_name))

    @property
    def sites(self) -> list[str]:
        return list(self.winner.plan.split_sizes)

    @cached_property
    def learned(self) -> bool:
        return self.beats_chance(self.winner)

    def beats_chance(self, run: Run | None) -> bool:
        if not (found := self.results(run)) or not beats_chance(*found.clients.values()):
            return False
        area = self.score(run, "auc")
        doubt = leakage.reach(self.leaks, found.overall, "auc")
        return not doubt or bool(area and area.low - doubt > 50)

    def results(self, run: Run | None, site: str = "") -> EvaluationResults | None:
        """Give a run's results on the test images that count, or on one site's."""
        found = self._clean_findings.get(name_of(run)) if run else None
        if not (found and site):
            return found
        own = found.clients.get(site)
        return EvaluationResults(found.classes, own, {site: own}) if own else None

    @cached_property
    def _clean_findings(self) -> dict[str, EvaluationResults | None]:
        return {
            name_of(run): leakage.without_leaked(run.results, self.leaks)
            for run in self.runs
            if run.results and run.results.clients
        }

    def score(self, run: Run | None, name: str = "", site: str = "") -> Estimate | None:
        found = self.results(run, site)
        return self.metric(name).estimate(*found.clients.values()) if found else None

    def gap(self, run: Run | None, other: Run | None, site: str = "") -> Estimate | None:
        ours, theirs = self.results(run, site), self.results(other, site)
        if not (ours and theirs):
            return None
        # On a site with one class, a model that has learnt nothing is always right.
        sides = on_the_same_images(ours, theirs, apart_from=self.one_class_sites)
        if not (sides[0] and (gap := difference(self.metric(), *sides))):
            return None
        return leakage.widened(gap, leakage.reach(self.leaks, ours.overall, self.score_name))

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
            "score": self.score_name,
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

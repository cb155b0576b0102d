"""What the test images say of the candidates that validation chose."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fl_sim.clinical import scores
from fl_sim.clinical.differences import difference, estimate
from fl_sim.clinical.evidence import Findings
from fl_sim.clinical.intervals import Estimate
from fl_sim.comparison.choosing import name_of, ranked, validation_score
from fl_sim.sweeps.paired import on_the_same_images
from fl_sim.sweeps.results import Run


@dataclass(frozen=True)
class Outcome:
    runs: list[Run]
    """At least one is complete, with a validation score, and is not pooled."""

    @cached_property
    def deployable(self) -> list[Run]:
        return ranked(self.runs, ("federated", "alone"))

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
    def sites(self) -> list[str]:
        return list(self.winner.plan.holdings)

    @cached_property
    def learned(self) -> bool:
        return beats_chance(self.winner)

    def score(self, run: Run | None, name: str = "", site: str = "") -> Estimate | None:
        found = _narrowed(run, site)
        return estimate(name or self.score_name, list(found.clients.values())) if found else None

    def gap(self, run: Run | None, other: Run | None, site: str = "") -> Estimate | None:
        ours, theirs = _narrowed(run, site), _narrowed(other, site)
        if not (ours and theirs and (sides := on_the_same_images(ours, theirs))[0]):
            return None
        return difference(self.score_name, *sides)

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


def beats_chance(run: Run | None) -> bool:
    found = _narrowed(run, "")
    return bool(found and scores.beats_chance(*found.clients.values()))


def _narrowed(run: Run | None, site: str) -> Findings | None:
    if not (run and (found := run.findings) and found.clients):
        return None
    if not site:
        return found
    own = found.clients.get(site)
    return Findings(found.classes, own, {site: own}) if own else None

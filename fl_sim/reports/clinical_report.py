"""The part of a report that a clinician reads, and its numbers as evaluation.json."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fl_sim.io.files import write_text
from fl_sim.metrics.assessment import Assessment, assess
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.predictions import EvaluationResults
from fl_sim.metrics.thresholds import operating_point
from fl_sim.reports import clinical_plots
from fl_sim.reports.page import Folds, Part, Plot
from fl_sim.reports.score_tables import class_table, headline_table, threshold_table
from fl_sim.reports.table_formats import Table

NUMBERS = "evaluation.json"
_MOST_CLIENTS = 256
_MOST_CLASSES_CROSSED = 12
_USUAL_SENSITIVITIES: tuple[int, ...] = (80, 90, 95)


@dataclass(frozen=True)
class ClinicalReport:
    results: EvaluationResults
    everyone: str = "All the clients"

    @cached_property
    def _overall(self) -> Assessment:
        return assess(self.results.overall, self.results.classes)

    @cached_property
    def _clients(self) -> dict[str, Assessment]:
        clients = self.results.clients if len(self.results.clients) <= _MOST_CLIENTS else {}
        return {name: assess(one, self.results.classes) for name, one in clients.items()}

    @cached_property
    def _target(self) -> Assessment | None:
        return assess(self.results.target, self.results.classes) if self.results.target else None

    def write_numbers(self, folder: Path) -> None:
        numbers = {
            "overall": self._overall.model_dump(),
            "clients": {name: one.model_dump() for name, one in self._clients.items()},
            "target": self._target and self._target.model_dump(),
        }
        write_text(folder / NUMBERS, json.dumps(numbers, allow_nan=False) + "\n")

    def parts(self) -> list[Part]:
        unseen = {"The unseen domain": self._target} if self._target else {}
        return [
            headline_table("Scores on the test images", {self.everyone: self._overall, **unseen}),
            class_table("By class", self._overall),
            *(class_table(f"{name}, by class", one, False) for name, one in unseen.items()),
            self._confusion(),
            *self._curves(),
            self._thresholds(),
            *self._by_client(),
        ]

    def _curves(self) -> list[Part]:
        if is_noised(self.results.overall):
            return []
        picture = clinical_plots.curves_by_class(self.results.overall, self.results.classes)
        note = (
            "A line for each class. A well calibrated model's dots lie on the diagonal; "
            "their areas show how many images they stand for."
        )
        return [Plot("ROC, precision and reliability", picture, note)]

    def _confusion(self) -> Part:
        overall, classes = self.results.overall, self.results.classes
        counted = "Noised counts" if is_noised(overall) else "Test images"
        if not overall.is_multi_label:
            picture = clinical_plots.confusion(overall.table("confusion"), classes)
            return Plot(
                "Confusion matrix", picture, f"{counted}, by their true and their predicted class."
            )
        rows = [[name, *map(str, own)] for name, own in zip(classes, overall.outcomes, strict=True)]
        header = ["Finding", "Found", "Missed", "Called in error", "Rightly not called"]
        return Table(f"{counted}, by finding", header, rows)

    def _thresholds(self) -> Table:
        """Those that an export can store: a client's own model has its own threshold."""
        found = self.results
        sets = [(self.everyone, found.validation, found.overall, _USUAL_SENSITIVITIES)]
        sets = [] if found.personal else sets
        if len(found.clients) <= _MOST_CLIENTS and found.personal:
            sets += [(n, v, found.clients[n], (90,)) for n, v in found.own_validation.items()]
        points = [
            (whose, operating_point(found.classes, label, wanted, val, test))
            for label in (range(2) if found.overall.is_binary else ())
            for whose, val, test, sensitivities in sets
            for wanted in sensitivities
            if val and val.counts[label]
        ]
        table = threshold_table("Operating points", points)
        flags = "--sensitivity 90 --positive CLASS" + " --client NAME" * found.personal
        table.notes.append(f"To store one in a model, give fl-sim export {flags}.")
        return table

    def _by_client(self) -> list[Part]:
        if len(self._clients) < 2:
            return []
        classes = self.results.classes
        of = (
            f"for the class {classes[1]}"
            if self.results.overall.is_binary
            else "averaged over its classes"
        )
        details = {
            name: [class_table("", one, explained=False), *_crossed(one)]
            for name, one in self._clients.items()
        }
        parts: list[Part] = [headline_table("Each client's scores", self._clients, explained=False)]
        exact = {name: one for name, one in self.results.clients.items() if not is_noised(one)}
        if exact:
            picture = clinical_plots.curves_by_client(exact, classes)
            parts.append(Plot("Each client's curves", picture, f"A line for each client, {of}."))
        return [*parts, Folds("Each client by class", details)]


def _crossed(assessed: Assessment) -> list[Table]:
    if len(classes := assessed.per_class) > _MOST_CLASSES_CROSSED or assessed.multi_label:
        return []
    rows = [[name, *(str(one.called.get(c, 0)) for c in classes)] for name, one in classes.items()]
    return [Table("", ["True class", *(f"Called {name}" for name in classes)], rows)]

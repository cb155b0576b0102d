"""The part of a classifier's report that a clinician reads."""

from collections.abc import Sequence

from fl_sim.metrics.assessment import Assessment
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import MetricState
from fl_sim.metrics.thresholds import operating_point
from fl_sim.reports import clinical_plots
from fl_sim.reports.page import Folds, Part, Plot
from fl_sim.reports.score_report import MOST_CLIENTS, ScoreReport
from fl_sim.reports.score_tables import class_table, headline_table, threshold_table
from fl_sim.reports.table_formats import Table

_MOST_CLASSES_CROSSED = 12
_USUAL_SENSITIVITIES: tuple[int, ...] = (80, 90, 95)


class ClinicalReport(ScoreReport):
    def parts(self) -> list[Part]:
        state, classes = self.results.overall, self.results.classes
        task = state.classification
        overall = {self.everyone: self.overall, **self.unseen}
        return [
            headline_table("Scores on the test images", overall, task.score_notes),
            class_table("By class", self.overall, task.describe_decision(at_threshold=False)),
            *(class_table(f"{name}, by class", scores) for name, scores in self.unseen.items()),
            task.confusion_section(state, classes),
            *self._curves(),
            self._thresholds(),
            *self._by_client(),
        ]

    @property
    def _is_binary(self) -> bool:
        return self.results.overall.task.is_binary(len(self.results.classes))

    def _curves(self) -> list[Part]:
        if is_noised(self.results.overall):
            return []
        picture = clinical_plots.curves_by_class(self.results.overall, self.results.classes)
        note = (
            "A line for each class. A well calibrated model's dots lie on the diagonal; "
            "their areas show how many images they stand for."
        )
        return [Plot("ROC, precision and reliability", picture, note)]

    def _thresholds(self) -> Table:
        """Those that an export can store: a client's own model has its own threshold."""
        found = self.results
        sets = [(self.everyone, found.validation, found.overall, _USUAL_SENSITIVITIES)]
        sets = [] if found.personal else sets
        if len(found.clients) <= MOST_CLIENTS and found.personal:
            sets += [(n, v, found.clients[n], (90,)) for n, v in found.own_validation.items()]
        points = [
            (whose, operating_point(found.classes, label, wanted, val, test))
            for label in (range(2) if self._is_binary else ())
            for whose, val, test, sensitivities in sets
            for wanted in sensitivities
            if val and val.counts[label]
        ]
        table = threshold_table("Operating points", points)
        flags = "--sensitivity 90 --positive CLASS" + " --client NAME" * found.personal
        table.notes.append(f"To store one in a model, give fl-sim export {flags}.")
        return table

    def _by_client(self) -> list[Part]:
        if len(self.clients) < 2:
            return []
        classes = self.results.classes
        of = f"for the class {classes[1]}" if self._is_binary else "averaged over its classes"
        details = {
            name: [class_table("", one), *_crossed(one)] for name, one in self.clients.items()
        }
        parts: list[Part] = [headline_table("Each client's scores", self.clients)]
        exact = {name: one for name, one in self.results.clients.items() if not is_noised(one)}
        if exact:
            picture = clinical_plots.curves_by_client(exact, classes)
            parts.append(Plot("Each client's curves", picture, f"A line for each client, {of}."))
        return [*parts, Folds("Each client by class", details)]


def confusion_matrix(state: MetricState, classes: Sequence[str]) -> Plot:
    picture = clinical_plots.confusion(state.table("confusion"), classes)
    note = f"{_counted(state)}, by their true and their predicted class."
    return Plot("Confusion matrix", picture, note)


def outcome_table(state: MetricState, classes: Sequence[str]) -> Table:
    rows = [[name, *map(str, counts)] for name, counts in zip(classes, state.outcomes, strict=True)]
    header = ["Label", "True positives", "False negatives", "False positives", "True negatives"]
    return Table(f"{_counted(state)}, by label", header, rows)


def _counted(state: MetricState) -> str:
    return "Noised counts" if is_noised(state) else "Test images"


def _crossed(assessed: Assessment) -> list[Table]:
    if (
        len(classes := assessed.per_class) > _MOST_CLASSES_CROSSED
        or not assessed.has_confusion_matrix
    ):
        return []
    rows = [[name, *(str(one.called.get(c, 0)) for c in classes)] for name, one in classes.items()]
    return [Table("", ["True class", *(f"Called {name}" for name in classes)], rows)]

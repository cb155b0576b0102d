"""The part of a classifier's report that a clinician reads."""

from collections.abc import Sequence

from fl_sim.metrics.assessment import Assessment
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import MetricState
from fl_sim.metrics.thresholds import operating_point
from fl_sim.reports import clinical_plots
from fl_sim.reports.page import Folds, Part, Plot
from fl_sim.reports.score_report import MAX_CLIENTS, ScoreReport
from fl_sim.reports.score_tables import class_table, headline_table, threshold_table
from fl_sim.reports.table_formats import Table

_MAX_CLASSES_TABULATED = 12
_USUAL_SENSITIVITIES: tuple[int, ...] = (80, 90, 95)


class ClinicalReport(ScoreReport):
    """A classifier's scores by class and by client, with its curves and thresholds."""

    def parts(self) -> list[Part]:
        state, classes = self.results.overall, self.results.classes
        task = state.classification
        overall = {self.overall_label: self.overall, **self.unseen}
        return [
            headline_table(
                "Scores on the test images", task.reported_metrics, overall, task.score_notes
            ),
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
        """List thresholds that an export can store. A personalized model has its own."""
        results = self.results
        points = []
        for label in range(2) if self._is_binary else ():
            for owner, validation, test, sensitivities in self._threshold_rows():
                if not (validation and validation.counts[label]):
                    continue
                for sensitivity in sensitivities:
                    point = operating_point(results.classes, label, sensitivity, validation, test)
                    points.append((owner, point))
        table = threshold_table("Operating points", points)
        flags = "--sensitivity 90 --positive CLASS"
        if results.personal:
            flags += " --client NAME"
        table.notes.append(f"To store one in a model, give fl-sim export {flags}.")
        return table

    def _threshold_rows(self) -> list[tuple[str, MetricState | None, MetricState, Sequence[int]]]:
        """List each model's owner, validation and test results, and the sensitivities to show."""
        results = self.results
        if not results.personal:
            return [(self.overall_label, results.validation, results.overall, _USUAL_SENSITIVITIES)]
        if len(results.clients) > MAX_CLIENTS:
            return []
        return [
            (name, validation, results.clients[name], (90,))
            for name, validation in results.own_validation.items()
        ]

    def _by_client(self) -> list[Part]:
        if len(self.clients) < 2:
            return []
        classes = self.results.classes
        metrics = self.results.overall.task.reported_metrics
        which = f"for the class {classes[1]}" if self._is_binary else "averaged over its classes"
        details = {
            name: [class_table("", scores), *_confusion_table(scores)]
            for name, scores in self.clients.items()
        }
        parts: list[Part] = [headline_table("Each client's scores", metrics, self.clients)]
        exact = {
            name: state for name, state in self.results.clients.items() if not is_noised(state)
        }
        if exact:
            picture = clinical_plots.curves_by_client(exact, classes)
            parts.append(Plot("Each client's curves", picture, f"A line for each client, {which}."))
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


def _confusion_table(assessed: Assessment) -> list[Table]:
    """Tabulate the confusion matrix, if there is one and it is small enough to read."""
    classes = assessed.per_class
    if len(classes) > _MAX_CLASSES_TABULATED or not assessed.has_confusion_matrix:
        return []
    rows = [
        [name, *(str(scores.called.get(predicted, 0)) for predicted in classes)]
        for name, scores in classes.items()
    ]
    return [Table("", ["True class", *(f"Predicted {name}" for name in classes)], rows)]

"""The part of a classifier's report that a clinician reads."""

from collections.abc import Iterator, Mapping, Sequence

from fl_sim.metrics.assessment import Assessment, PositiveScores
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import MetricState
from fl_sim.metrics.thresholds import operating_point
from fl_sim.reports import clinical_plots
from fl_sim.reports.page import Folds, Part, Plot
from fl_sim.reports.score_report import ScoreReport
from fl_sim.reports.score_tables import (
    class_table,
    grade_table,
    headline_table,
    positive_table,
    threshold_table,
    with_interval,
)
from fl_sim.reports.table_formats import Table

_MAX_CLASSES_TABULATED = 12
_BY_PATIENT = "By patient"
_USUAL_SENSITIVITIES: tuple[int, ...] = (80, 90, 95)

_ThresholdRow = tuple[str, MetricState | None, MetricState | None, Sequence[int]]


class ClinicalReport(ScoreReport):
    """A classifier's scores by class and by client, with its curves and thresholds."""

    def summary(self) -> list[str]:
        positive = self.results.options.positive
        scores = self.positive_scores(self.results.breakdown.everyone.positive)
        if not (positive and scores):
            return []
        counted = "by noised counts" if scores.noised else f"on {self.counted(scores.images)}"
        start = f"{counted.capitalize()}, with {positive.words} as positive"
        rates = {"sensitivity": scores.sensitivity, "specificity": scores.specificity}
        if not all(rates.values()):  # the other scores would follow from the labels alone
            known = [f"the {name} is {with_interval(one)}" for name, one in rates.items() if one]
            return (
                [f"{start}, {''.join(known)} percent. No other score has a meaning."]
                if known
                else []
            )
        text = (
            f"{start}, the sensitivity is {with_interval(scores.sensitivity)}, the specificity "
            f"{with_interval(scores.specificity)} and the AUC {with_interval(scores.auc)}, all in "
            "percent. At their prevalence of "
            f"{100 * scores.positives / max(1, scores.images):.0f}%, the PPV is "
            f"{with_interval(scores.ppv)} and the NPV {with_interval(scores.npv)}."
        )
        if scores.prevalence:
            ppv, npv = map(with_interval, scores.at_prevalence.values())
            text += f" At {100 * scores.prevalence:g}%, they would be {ppv} and {npv}."
        return [text]

    def lead_parts(self) -> list[Part]:
        results = self.results
        by_patient = results.breakdown.by_patient
        states = {
            self.overall_label: results.breakdown.everyone.positive,
            _BY_PATIENT: by_patient.positive if by_patient else None,
            "The unseen domain": results.positive_of(results.target) if results.target else None,
        }
        assessed = self._positive_rows(states)
        if not assessed:
            return []
        table = positive_table(assessed, results.positive_threshold)
        if _BY_PATIENT in assessed:
            table.notes.append(
                "A patient is positive if any of their images is, and is judged by the likeliest."
            )
        return [table]

    def _positive_rows(self, states: Mapping[str, MetricState | None]) -> dict[str, PositiveScores]:
        assessed = {name: self.positive_scores(state) for name, state in states.items()}
        return {name: scores for name, scores in assessed.items() if scores}

    def parts(self) -> list[Part]:
        state, classes = self.results.overall, self.results.classes
        task = state.classification
        decision = task.describe_decision(at_threshold=self.results.threshold is not None)
        return [
            self._headlines(),
            *self.subgroup_parts(),
            *self._grades(),
            class_table("By class", self.overall, decision),
            *(class_table(f"{name}, by class", scores) for name, scores in self.unseen.items()),
            task.confusion_section(state, classes),
            *self._curves(),
            self._thresholds(),
            *self._by_client(),
        ]

    def _headlines(self) -> Table:
        task = self.results.overall.classification
        rows, notes = {self.overall_label: self.overall}, list(task.score_notes)
        by_patient = self.results.breakdown.by_patient
        if by_patient and by_patient.overall:
            rows[_BY_PATIENT] = self._assess(by_patient.overall)
            notes.append("By patient, each counts once, with the mean of their probabilities.")
            mixed = by_patient.patients - by_patient.overall.images
            if mixed:
                notes[-1] += f" That leaves out {mixed:,} whose images have different labels."
        if self.results.threshold:
            notes.append(
                "Predicted classes follow the model's threshold, here and below. That trades "
                "accuracy for sensitivity."
            )
        title = "Scores on the test images"
        return headline_table(title, task.reported_metrics, rows | self.unseen, notes)

    def _grades(self) -> list[Part]:
        scores = self.grade_scores(self.results.overall)
        if not any(scores.values()):
            return []
        return [grade_table({self.overall_label: scores}, self.results.classes)]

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
        plots: list[Part] = [Plot("ROC, precision and reliability", picture, note)]
        positive, state = self.results.options.positive, self.results.breakdown.everyone.positive
        if positive and positive.merged_task and state and state.classes_with_auc():
            picture = clinical_plots.positive_curves(state, positive.label, positive.words)
            plots.insert(0, Plot("Curves of the positive classes", picture))
        return plots

    def _thresholds(self) -> Table:
        """List thresholds that an export can store. A personalized model has its own."""
        results = self.results
        positive = results.options.positive
        if positive and (positive.merged_task or self._is_binary):
            labels = {positive.label: positive.words}
        else:
            labels = dict(enumerate(results.classes)) if self._is_binary else {}
        points = []
        for label, name in labels.items():
            for owner, validation, test, sensitivities in self._threshold_rows():
                if not (validation and validation.counts[label]):
                    continue
                for sensitivity in sensitivities:
                    known_test = None if is_noised(test) else test
                    point = operating_point(name, label, sensitivity, validation, known_test)
                    points.append((owner, point))
        table = threshold_table("Operating points", points)
        flags = "--sensitivity 90" if positive else "--sensitivity 90 --positive CLASS"
        if results.personal:
            flags += " --client NAME"
        table.notes.append(f"To store one in a model, give fl-sim export {flags}.")
        return table

    def _threshold_rows(self) -> Iterator[_ThresholdRow]:
        """Yield each model's owner, validation and test results, and the sensitivities to show."""
        results = self.results
        is_merged = results.options.positive and not self._is_binary
        if not results.personal:
            validation = results.validation
            test: MetricState | None = results.overall
            if is_merged:
                validation, test = (
                    results.positive_validation(),
                    results.breakdown.everyone.positive,
                )
            yield self.overall_label, validation, test, _USUAL_SENSITIVITIES
            return
        for name in self.clients:
            if is_merged:
                yield name, results.positive_validation(name), results.positive_at(name), (90,)
            else:
                yield name, results.own_validation.get(name), results.clients[name], (90,)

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
        assessed = self._positive_rows(
            {name: self.results.positive_at(name) for name in self.clients}
        )
        if assessed:
            parts.append(
                positive_table(assessed, title="Each client's scores for the positive classes")
            )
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

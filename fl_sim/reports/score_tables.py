"""Scores with their intervals, as the tables that reports and model cards share."""

from collections.abc import Mapping, Sequence

from fl_sim.metrics.assessment import Assessment, PositiveScores
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.kappa import KAPPA
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.rates import Rates
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.reports.table_formats import Table
from fl_sim.utils.errors import listing
from fl_sim.utils.terminal import percent

_INTERVALS = (
    "In percent, with 95% intervals that count a patient's images together where the data has a "
    "group column. They show the uncertainty from these test images, and not that from training."
)
_FROM_SUMS = (
    "Made from sums, since no image's result leaves a real site: the AUC and the curves come from "
    "histograms, and the AUC's interval may be wider than it need be."
)
_NOISED = (
    "Noised figures come from counts to which a site's privacy limit has added noise, and their "
    "intervals include it. A patient counts once, however many images they have. A class that is "
    "too rare to show through the noise has no figure, and is left out of the means. The AUC comes "
    "from ten bins, and its interval also allows for the ties in them. The sizes, the accuracy, "
    "the confusion matrix and the AUC each have noise of their own, so their figures and totals "
    "can disagree: go by the intervals. In a total, a site with exact scores counts its images "
    "divided by those of a typical patient."
)


def with_interval(estimate: Estimate | None, sign: str = "", digits: str = ".1f") -> str:
    """Write an estimate as "63.6 (55.0 to 71.4)". `sign` is "+" for a difference."""
    if estimate is None:
        return "n/a"
    value, low, high = (f"{number:{sign}z{digits}}" for number in estimate)
    return f"{value} ({low} to {high})"


def digits_of(metric: Metric) -> str:
    """Return the format specification with which `Metric.number` writes a value."""
    return ".1f" if metric.unit == "%" else ".4g"


def with_unit(heading: str, metric: Metric) -> str:
    return f"{heading}, {metric.unit}" if metric.unit else heading


def headline_table(
    title: str,
    metrics: Sequence[Metric],
    assessed: Mapping[str, Assessment],
    task_notes: Sequence[str] | None = None,
) -> Table:
    """Tabulate a classifier's overall scores. Given the task's notes, it explains them too."""
    rows = [
        [
            f"{name} (noised)" if scores.noised else name,
            str(scores.images),
            *(with_interval(getattr(scores, metric.name)) for metric in metrics),
            percent(scores.calibration_error),
        ]
        for name, scores in assessed.items()
    ]
    header = ["Images of", "Number", *(metric.title for metric in metrics), "Calibration error"]
    if task_notes is None:
        return Table(title, header, rows)
    notes = [
        _INTERVALS,
        "The calibration error is the mean gap between stated and observed probability.",
        *task_notes,
    ]
    if any(scores.from_sums and not scores.noised for scores in assessed.values()):
        notes.append(_FROM_SUMS)
    if any(scores.noised for scores in assessed.values()):
        notes.append(_NOISED)
    return Table(title, header, rows, notes)


def positive_table(
    assessed: Mapping[str, PositiveScores], threshold: float | None = None, title: str = ""
) -> Table:
    """Tabulate the scores of the `positive` classes against the rest."""
    first = next(iter(assessed.values()))
    words = " or ".join(filter(None, [", ".join(first.classes[:-1]), first.classes[-1]]))
    header = ["", "Number", "Positive", "Sensitivity", "Specificity", "PPV", "NPV", "AUC"]
    rows = []
    for name, scores in assessed.items():
        estimates = [scores.sensitivity, scores.specificity, scores.ppv, scores.npv, scores.auc]
        rows.append(
            [
                f"{name} (noised)" if scores.noised else name,
                f"{scores.images:,}",
                f"{scores.positives:,}",
                *map(with_interval, estimates),
            ]
        )
        if scores.prevalence:
            stated = map(with_interval, scores.at_prevalence.values())
            rows.append(
                [f"at a prevalence of {100 * scores.prevalence:g}%", *[""] * 4, *stated, ""]
            )
    what = "the sum of those probabilities" if len(first.classes) > 1 else "that probability"
    note = (
        f"In percent, with 95% intervals. An image is called {words} if {what} is at least "
        f"{threshold or 0.5:.4g}. The PPV and NPV hold only where the disease is as common as it "
        "is here"
    )
    note += ", or as their row says." if first.prevalence else "."
    return Table(title or f"Detecting {words}", header, rows, [] if title else [note])


def grade_table(assessed: Mapping[str, Rates], classes: Sequence[str]) -> Table:
    rows = [[name, with_interval(scores[KAPPA.name])] for name, scores in assessed.items()]
    note = (
        "Cohen's kappa with quadratic weights, in percent: 0 is chance, and a mistake of two "
        f"grades costs four times one of one. It means something only if {' < '.join(classes)}."
    )
    return Table("Agreement on the grade", ["Images of", KAPPA.title], rows, [note])


def class_table(title: str, assessed: Assessment, decision: str = "") -> Table:
    """Tabulate each class's scores. `decision` says how predictions were made, for a note."""
    counted = "Noised count" if assessed.noised else "Images"
    header = ["Class", counted, "Sensitivity", "Specificity", "PPV", "NPV", "AUC"]
    has_mistakes = assessed.has_confusion_matrix
    if has_mistakes:
        header.append("Mistaken for")
    rows = []
    for name, scores in assessed.per_class.items():
        estimates = scores.sensitivity, scores.specificity, scores.ppv, scores.npv, scores.auc
        rows.append([name, str(scores.images), *map(with_interval, estimates)])
        if has_mistakes:
            rows[-1].append(_mistaken_for(name, scores.called))
    note = (
        f"{decision} The positive and negative predictive values hold only where the classes are "
        "as common as they are here."
    )
    return Table(title, header, rows, [note] if decision else [])


def _mistaken_for(own: str, called: Mapping[str, int]) -> str:
    """Name the classes that one class was most often mistaken for."""
    others = sorted(called.keys() - {own}, key=lambda name: (-called[name], name))
    return listing([f"{name} ({called[name]})" for name in others], most=3)


def threshold_table(title: str, points: Sequence[tuple[str, OperatingPoint]]) -> Table:
    rows = [
        [
            point.positive,
            owner,
            f"{point.wanted_sensitivity:g}",
            f"{point.threshold:.4g}",
            str(point.validation_positives),
            *(with_interval(point.test.get(key)) for key in ("sensitivity", "specificity")),
        ]
        for owner, point in points
    ]
    header = ["Positive class", "For", "Wanted sensitivity", "Threshold", "Validation positives"]
    note = (
        "An image is called positive if its probability is at least the threshold. Each threshold "
        "is the highest that reaches the wanted sensitivity on validation images."
    )
    return Table(title, [*header, "Test sensitivity", "Test specificity"], rows, [note])

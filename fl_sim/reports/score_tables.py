"""Scores with their intervals, as the tables that reports and model cards share."""

from collections.abc import Mapping, Sequence

from fl_sim.metrics.assessment import Assessment
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.reports.table_formats import Table
from fl_sim.utils.errors import listing
from fl_sim.utils.terminal import percent

SCORE_NAMES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC"}
_INTERVALS = (
    "In percent, with 95% intervals that count a patient's images together where the data has a "
    "group column. They show the doubt that comes from these test images, not that from training."
)
_OF_FINDINGS = (
    "Each score is a mean over the findings, of a yes or no for each. Where findings are rare, "
    "calling none gives a high accuracy, so go by the AUC."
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


def with_interval(estimate: Estimate | None, sign: str = "") -> str:
    """`sign` is "+" for a difference."""
    if estimate is None:
        return "n/a"
    value, low, high = (f"{one:{sign}z.1f}" for one in estimate)
    return f"{value} ({low} to {high})"


def headline_table(title: str, assessed: Mapping[str, Assessment], explained: bool = True) -> Table:
    rows = [
        [
            f"{name} (noised)" if one.noised else name,
            str(one.images),
            *(with_interval(getattr(one, key)) for key in SCORE_NAMES),
            percent(one.calibration_error),
        ]
        for name, one in assessed.items()
    ]
    notes = [
        _INTERVALS,
        "The calibration error is the mean gap between stated and observed probability.",
        *[_OF_FINDINGS] * any(one.multi_label for one in assessed.values()),
        *[_FROM_SUMS] * any(one.from_sums and not one.noised for one in assessed.values()),
    ]
    if any(one.noised for one in assessed.values()):
        notes.append(_NOISED)
    header = ["Images of", "Number", *SCORE_NAMES.values(), "Calibration error"]
    return Table(title, header, rows, notes if explained else [])


def class_table(title: str, assessed: Assessment, explained: bool = True, rule: str = "") -> Table:
    """`rule` says how an image is called, if not as its likeliest class."""
    rows = [
        [
            name,
            str(one.images),
            *map(with_interval, (one.sensitivity, one.specificity, one.ppv, one.npv, one.auc)),
            *[_mistaken_for(name, one.called)] * (not assessed.multi_label),
        ]
        for name, one in assessed.per_class.items()
    ]
    how = (
        "A finding is called from a probability of a half up."
        if assessed.multi_label
        else f"Each class against the rest, {rule or 'with the likeliest class as the prediction'}."
    )
    note = (
        f"{how} The positive and negative predictive values hold only where the classes are as "
        "common as they are here."
    )
    counted = "Noised count" if assessed.noised else "Images"
    header = ["Class", counted, "Sensitivity", "Specificity", "PPV", "NPV", "AUC"]
    return Table(
        title, header + ["Mistaken for"] * (not assessed.multi_label), rows, [note] * explained
    )


def _mistaken_for(own: str, called: Mapping[str, int]) -> str:
    others = sorted(called.keys() - {own}, key=lambda name: (-called[name], name))
    return listing([f"{name} ({called[name]})" for name in others], most=3)


def threshold_table(title: str, points: Sequence[tuple[str, OperatingPoint]]) -> Table:
    rows = [
        [
            point.positive,
            whose,
            f"{point.wanted_sensitivity:g}",
            f"{point.threshold:.4g}",
            str(point.validation_positives),
            *(with_interval(point.test.get(key)) for key in ("sensitivity", "specificity")),
        ]
        for whose, point in points
    ]
    header = ["Positive class", "For", "Wanted sensitivity", "Threshold", "Validation positives"]
    note = (
        "An image is called positive from that probability up. Each threshold is the highest that "
        "reaches the wanted sensitivity on validation images."
    )
    return Table(title, [*header, "Test sensitivity", "Test specificity"], rows, [note])

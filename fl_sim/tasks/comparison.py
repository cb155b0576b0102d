"""What `fl-sim compare` needs to know of a task, and what it knows of classification."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fl_sim.metrics.auc import AUC, beats_chance
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import MetricState

_MAX_CLASSES_IN_WORDS = 3


class Comparison(ABC):
    """How the candidates for a task are trained, judged and described."""

    metric: ClassVar[Metric]
    """The score that shows whether anything was learned."""
    settings: ClassVar[Mapping[str, Any]]
    """The settings of every candidate."""
    preset: ClassVar[str]
    """The preset that candidates with pretrained weights start from."""
    preset_changes: ClassVar[Mapping[str, Any]] = {}
    terms: ClassVar[str]
    """A sentence that explains `metric` to a reader outside the field."""
    metric_note: ClassVar[str] = ""
    """How `metric` differs here from a run's own."""
    without_skill: ClassVar[str]
    """The name of a prediction that takes no skill, as the subject of a sentence."""
    why_unscored: ClassVar[str]
    """The reason why test images may not define `metric`."""

    @abstractmethod
    def chance(self, metric: Metric, state: MetricState) -> float:
        """Return the score that takes no skill on these examples."""

    @abstractmethod
    def beats_chance(self, sites: Sequence[MetricState]) -> bool:
        """Test whether `metric` is above that."""

    @abstractmethod
    def describe(self, state: MetricState, classes: Sequence[str]) -> str:
        """Write a clause with the further scores that a clinician would ask for."""

    @abstractmethod
    def never_predicted(self, state: MetricState) -> str:
        """Name what the images have and the model never predicts, or else return ""."""


class ClassifierComparison(Comparison):
    """Classifiers are judged by their AUC."""

    metric = AUC
    settings: ClassVar[Mapping[str, Any]] = {"select_by": "auc", "class_weights": "balanced"}
    preset = "pretrained"
    preset_changes: ClassVar[Mapping[str, Any]] = {"rounds": 5}
    terms = (
        "The AUC is how often, in percent, an image of a class is rated above one of another: 50 "
        "is guessing, and 100 is perfect."
    )
    metric_note = (
        " Here the AUC compares images within a site, so it can differ from that of all the images "
        "together."
    )
    without_skill = "guessing"
    why_unscored = (
        "no site has results on test images of two classes, and knowing a site's one class takes "
        "no image"
    )

    def chance(self, metric: Metric, state: MetricState) -> float:
        if metric.name == AUC.name:
            return 50
        return 100 / state.classification.choices_per_decision(len(state.counts))

    def beats_chance(self, sites: Sequence[MetricState]) -> bool:
        return beats_chance(*sites)

    def describe(self, state: MetricState, classes: Sequence[str]) -> str:
        """Give each class's sensitivity, or with many classes the share of correct answers."""
        hits, counts = state.outcomes[:, 0], state.counts
        if len(classes) > _MAX_CLASSES_IN_WORDS:
            text = state.classification.describe_hits(hits.sum(), counts.sum())
            return f"{text} ({hits.sum() / max(1, counts.sum()):.1%})"
        by_class = [
            f"{hit / count:.1%} ({hit:,} of {count:,}) for “{name}”"
            for hit, count, name in zip(hits, counts, classes, strict=True)
            if count
        ]
        return f"its sensitivity is {' and '.join(by_class)}"

    def never_predicted(self, state: MetricState) -> str:
        never = state.never_predicted()
        count = 0 if is_noised(state) else never.sum()
        return f"{count} of the {len(never)} classes" if count else ""

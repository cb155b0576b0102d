"""The outcome of an evaluation, wherever its images were."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fl_sim.data.cache import ImageCache
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.breakdown import ScoreOptions
from fl_sim.metrics.confidence_intervals import Estimate, newcombe
from fl_sim.metrics.differences import difference
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.results import EvaluationResults, SiteDetails
from fl_sim.metrics.state import MetricState
from fl_sim.protocol.job import Job
from fl_sim.protocol.queries import Cohort, LeftOut
from fl_sim.studies.evaluate.models import Model
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.training.inference import threshold_in


@dataclass(frozen=True)
class Scored:
    """One model's results."""

    model: Model
    results: EvaluationResults | None
    """They are None if every site has withheld its sums."""
    sites: SiteDetails


@dataclass(frozen=True)
class Contrast:
    """One score of two models, and the first's minus the second's."""

    key: str
    metric: Metric
    words: str
    scores: tuple[Estimate | None, Estimate | None]
    difference: Estimate | None


@dataclass(frozen=True)
class Outcome:
    """One or two models' results on the same images."""

    job: Job
    scored: list[Scored]
    cohorts: dict[str, Cohort]
    left_out: LeftOut | None
    """The images that a model had seen. It is None if that was not checked, or was withheld."""
    is_checked: bool
    """Whether every run that trained the models was at hand, to find their patients in."""
    data_warnings: list[str]
    notes: list[str]
    cache: ImageCache | None = None

    @cached_property
    def options(self) -> ScoreOptions:
        return score_options(self.job)

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """Compare two models, first on the `positive` classes."""
        ours, theirs = self.scored[0].results, self.scored[-1].results
        if len(self.scored) < 2 or not (ours and theirs):
            return []
        contrasts = []
        positive = self.options.positive
        states = ours.breakdown.everyone.positive, theirs.breakdown.everyone.positive
        if positive and states[0] and states[1]:
            for metric in positive.metrics:
                words = f"{metric.words} for {positive.words}"
                contrasts.append(_contrast(f"positive_{metric.name}", metric, words, *states))
        for metric in (*ours.overall.task.reported_metrics, *self.options.grade_metrics):
            contrasts.append(
                _contrast(metric.name, metric, metric.words, ours.overall, theirs.overall)
            )
        return contrasts

    def warnings(self) -> list[str]:
        warnings = list(self.data_warnings)
        for scored in self.scored:
            start = f"for {scored.model.name}, " if len(self.scored) > 1 else ""
            warnings += [start + text for text in self._model_warnings(scored)]
        return warnings

    def _model_warnings(self, scored: Scored) -> Iterator[str]:
        results, positive = scored.results, self.options.positive
        if not results:
            yield from scored.sites.own_warnings(self.options)
            return
        yield from results.overall.task.evaluation_warnings(results.overall, results.classes)
        yield from self._against_card(scored.model, results)
        yield from results.warnings()
        threshold = threshold_in(self.job, scored.model.spec)
        if threshold and positive and results.positive_threshold is None:
            yield (
                f"its threshold is for {scored.model.exported.positive}, so {positive.words} is "
                "called from a probability of a half."
            )

    def _against_card(self, model: Model, results: EvaluationResults) -> Iterator[str]:
        """Warn if a model does clearly worse here than on the images of its card."""
        facts, task = model.about.facts, task_for(self.job.settings)
        metric = AUC if AUC in task.reported_metrics else task.headline
        if not (facts and facts.scores):
            return
        numbers = facts.scores.model_dump()
        on_card = numbers.get("scores", numbers).get(metric.name)
        here, words = metric.estimate(results.overall), metric.words
        positive, state = self.options.positive, results.breakdown.everyone.positive
        if positive and state and facts.positive and facts.positive.classes == positive.names:
            on_card, here = facts.positive.auc, positive.scores(state)["auc"]
            words += f" for {positive.words}"
        if not (here and isinstance(on_card, tuple)):
            return
        gap = newcombe(here, Estimate(*on_card))
        if gap.high < 0 if metric.higher_is_better else gap.low > 0:
            yield (
                f"the {words} is clearly worse here than on the model's card: "
                f"{metric.text(here.value)}, against {metric.text(on_card[0])}."
            )


def _contrast(
    key: str, metric: Metric, words: str, ours: MetricState | None, theirs: MetricState | None
) -> Contrast:
    assert ours and theirs
    scores = metric.estimate(ours), metric.estimate(theirs)
    return Contrast(key, metric, words, scores, difference(metric, [ours], [theirs]))

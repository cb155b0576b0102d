"""The base class of the tasks. A task loads PyTorch only when used, since the server reads it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.data.cache import ImageCache
from fl_sim.data.selections import ClientData, Selection
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.metrics.assessment import AnyScores, MetricScores
from fl_sim.metrics.metric import LOSS, Metric, Shapes
from fl_sim.metrics.noised_tables import Layout
from fl_sim.metrics.positive import Positive
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import MetricState, Predictions, Threshold
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.protocol.evaluation import Scores
from fl_sim.protocol.job import ExampleKind, Job
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.sums import Counts
from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed
from fl_sim.tasks.comparison import Comparison
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.names import natural_order

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fl_sim.reports.page import Part
    from fl_sim.reports.score_report import ScoreReport
    from fl_sim.reports.table_formats import Table
    from fl_sim.training.method import Method

Columns = dict[str, list[object]]
"""A table by its columns: each one's header, and a value for each example."""


class Task(LabelReader, ABC):
    """What a model is asked to do: its targets, outputs, loss, metrics and reports.

    A new task gives `name`, `metrics` and the three abstract methods. The rest has defaults that
    suit a model whose outputs are its predictions. `LabelReader` has the methods that read files.
    """

    metrics: ClassVar[tuple[Metric, ...]]
    """The metrics that each client reports. The first is the headline."""
    comparison: ClassVar[Comparison | None] = None
    """How `compare` judges its candidates, if it can."""
    exact_tables: ClassVar[str] = "sums of the scores"
    noised_tables: ClassVar[str] = "sums of the scores"
    """These two tell a site's administrator what its tables hold."""
    has_closed_form_head: ClassVar[bool] = False
    freezes_backbone: ClassVar[bool] = False
    """Whether a pretrained backbone is frozen, unless `backbone-lr` is given."""
    pools_bags: ClassVar[bool] = True
    """Whether a bag gets one output. Otherwise its images train apart, and are scored together."""
    predicts_masks: ClassVar[bool] = False
    """Whether `fl-sim predict` writes files, with `mask_from`."""
    gives_probabilities: ClassVar[bool] = False
    """Whether its outputs are logits, which an export can recalibrate."""

    @abstractmethod
    def output_names(self, images: ImageCache, settings: Settings) -> tuple[str, ...]:
        """Name the outputs of the model's head. A run stores them as its `classes`."""

    @abstractmethod
    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray:
        """Return each example's target, in the form that `loss` takes."""

    @abstractmethod
    def loss(self, logits: "Tensor", targets: "Tensor", weights: "Tensor | None") -> "Tensor":
        """Compute a batch's mean loss. `weights` are those of `class_weights`, or None."""

    # Settings and data

    def default_settings(self) -> dict[str, Any]:
        return {"select_by": dashed(self.headline.name)}

    def complete_classes(self, classes: Sequence[str]) -> tuple[str, ...]:
        """Add to a user's `classes` any that go without saying."""
        return tuple(classes)

    def order_classes(self, names: set[str]) -> tuple[str, ...]:
        """Put in order the classes that real sites say they have."""
        return tuple(natural_order(names))

    def check_settings(self, settings: Settings) -> None:
        """Raise an InputError if the task cannot work with these settings."""
        self.selection_metric(settings)

    def check_method(self, method: "Method", settings: Settings) -> None:
        """Raise an InputError if the method cannot train for this task."""

    def check_output_names(self, names: Sequence[str]) -> None:
        """Raise an InputError if a stored model of this task cannot have these outputs."""

    def check_labels(
        self, images: ImageCache, classes: Sequence[str], origin: str, settings: Settings
    ) -> None:
        """Raise an InputError if the images of `origin` have labels that the run cannot use."""

    def split_diagnostics(
        self,
        images: ImageCache,
        clients: dict[str, ClientData],
        classes: tuple[str, ...],
        settings: Settings,
    ) -> Iterator[Diagnostic]:
        """Advise on the labels that a simulation's clients hold."""
        return iter(())

    def site_diagnostics(self, held: Mapping[str, Sequence[str]], job: Job) -> Iterator[Diagnostic]:
        """Advise on the classes that real sites say they hold."""
        return iter(())

    def describe_outputs(self, names: Sequence[str]) -> str:
        """End a sentence that counts the images."""
        return f"with the targets {', '.join(names)}"

    # Training

    def with_head(self, network: "nn.Module", job: Job) -> "nn.Module":
        """Give a network this task's head. It comes with a linear one."""
        if job.settings.pooling == "mean":
            return network
        from fl_sim.models.bag_pooling import with_attention

        return with_attention(network)

    def check_output(self, output: object, job: Job) -> None:
        """Raise an InputError unless this is the right shape for a model's output on one image."""
        shape = tuple(getattr(output, "shape", ()))
        if shape != (1, len(job.classes) + (job.settings.pooling == "attention")):
            raise InputError(
                f"{job.settings.model} gives outputs shaped {shape}, not one score for each class."
            )

    def separable_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Compute a mean of terms that each depend on one example alone, as DP-SGD needs."""
        return self.loss(logits, targets, None)

    def blank_targets(self, examples: int, outputs: int, image_size: int) -> np.ndarray:
        """Make targets of the right shape and type, for counting a method's arithmetic."""
        return np.zeros((examples, outputs), np.float32)

    def class_counts(self, targets: np.ndarray, n_classes: int) -> np.ndarray:
        """Count the examples of each class, from class numbers or from 0/1 columns."""
        if targets.ndim > 1:
            return np.asarray(targets.sum(axis=0))
        return np.bincount(targets, minlength=n_classes)

    def class_weights(self, targets: np.ndarray, n_classes: int) -> np.ndarray | None:
        """Return the weights that make all the classes of these examples count alike."""
        return None

    def closed_form_head(self, job: Job) -> ClosedFormHead:
        raise InputError(f"the task {self.name} has no closed-form head.")

    def ridge_targets(self, labels: np.ndarray, n_classes: int) -> np.ndarray:
        """Encode each target as a vector whose L2 norm is 1, for that head under `epsilon`."""
        raise NotImplementedError

    # Scoring

    def kept_outputs(
        self, logits: "Tensor", images: Selection, positions: np.ndarray, classes: Sequence[str]
    ) -> np.ndarray:
        """Reduce a batch's logits to a row for each example, from which the metrics follow."""
        return logits.float().cpu().numpy()

    def measure_example(
        self, logits: Iterable["Tensor"], images: Selection, position: int, classes: Sequence[str]
    ) -> np.ndarray:
        """Make one such row from the logits of each of a bag's images, unless it `pools_bags`."""
        raise NotImplementedError

    def blank_outputs(self, examples: int, outputs: int) -> np.ndarray:
        """Make rows of zeros, like those of `kept_outputs`."""
        return np.zeros((examples, outputs), np.float32)

    def count_outputs(self, kept: np.ndarray) -> int:
        return int(kept.shape[1])

    def count_examples(self, state: MetricState) -> int:
        """Read the number of examples from summed tables."""
        return int(state.outcomes[0].sum())

    def patient_size(self, state: MetricState) -> float:
        """Read the mean number of examples that an example's patient has."""
        return float(state.table("moments")[0].sum() / state.images)

    def class_sizes(self, state: MetricState) -> np.ndarray:
        """Read the number of examples of each class."""
        return np.asarray(state.outcomes[:, 0] + state.outcomes[:, 1])

    @property
    def headline(self) -> Metric:
        return self.metrics[0]

    @property
    def reported_metrics(self) -> tuple[Metric, ...]:
        """The metrics that are reported over all the clients' examples together."""
        return tuple(metric for metric in self.metrics if metric is not LOSS)

    @property
    def metrics_with_tables(self) -> tuple[Metric, ...]:
        """The metrics whose tables a client sends."""
        return self.metrics

    @property
    def selectable_metrics(self) -> tuple[Metric, ...]:
        """The metrics that `select-by` can name."""
        return self.metrics

    def selection_metric(self, settings: Settings) -> Metric:
        choices = {dashed(metric.name): metric for metric in self.selectable_metrics}
        if settings.select_by not in choices:
            hint = suggestion(settings.select_by, choices)
            raise InputError(
                f"select-by = '{settings.select_by}' is no metric of the task {self.name}. {hint}"
            )
        return choices[settings.select_by]

    def score(self, predictions: Predictions) -> Scores:
        """Compute every metric where the examples are, so that only these few numbers travel."""
        if not np.isfinite(predictions.logits).all():
            raise FloatingPointError("the model's outputs are not finite; lower `lr`")
        return {metric.name: metric.value(predictions) for metric in self.metrics}

    def check_scores(self, scores: Scores) -> None:
        """Raise a ValueError unless a client's scores could be this task's."""
        if scores.get(self.headline.name) is None:
            raise ValueError(f"its scores lack the {self.headline.words}")
        for metric in self.metrics:
            value, (least, most) = scores.get(metric.name), metric.bounds
            if value is not None and not least <= value <= most:
                raise ValueError(f"its {metric.words} should be in percent, and is {value:g}")

    def mean_loss(self, predictions: Predictions) -> float:
        import torch

        logits, targets = torch.tensor(predictions.logits), torch.tensor(predictions.labels)
        return float(self.loss(logits, targets, None))

    def chance_loss(self, n_classes: int) -> float | None:
        """Return the loss of guessing, if it is known without the data."""
        return None

    def table_shapes(self, outputs: int) -> Shapes:
        """Name and shape the tables that add up over clients. With none, no overall is known."""
        shapes: Shapes = {}
        for metric in self.metrics_with_tables:
            shapes |= metric.table_shapes(self, outputs)
        return shapes

    def tables(self, predictions: Predictions) -> Counts:
        return {name: predictions.table(name) for name in self.table_shapes(predictions.outputs)}

    def per_client_tables(self) -> tuple[str, ...]:
        """Name the small tables that a simulation's checkpoint keeps for each client."""
        return ()

    def noised_layout(self, n_classes: int) -> Layout:
        """Describe the tables that a site with a privacy limit sends."""
        raise InputError(f"the task {self.name} has no scores that can be noised.")

    def overall(self, state: MetricState, classes: Sequence[str]) -> dict[str, Any]:
        """Make summary.json's `overall`, from the state of all the clients' examples."""
        return {metric.name: metric.value(state) for metric in self.reported_metrics}

    def overall_by_class(self, state: MetricState, classes: Sequence[str]) -> dict[str, Any]:
        """Make the part of `overall` that is by class, from a state that may be noised."""
        return {}

    def assess(self, state: MetricState, classes: Sequence[str]) -> AnyScores:
        """Make the record of scores that evaluation.json and model.json hold."""
        scores = {
            metric.name: metric.estimate(state) or metric.value(state)
            for metric in self.reported_metrics
        }
        images = state.images if isinstance(state, Predictions) else None
        return MetricScores(images=images, scores=scores)

    def result_warnings(
        self, overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
    ) -> list[str]:
        """Warn of a useless result. `clients` have only the `per_client_tables`."""
        return []

    def evaluation_warnings(self, state: MetricState, classes: Sequence[str]) -> list[str]:
        """Warn of a useless result of `fl-sim evaluate`."""
        return []

    # Breaking scores down

    def positive(self, names: Sequence[str], classes: Sequence[str], is_declared: bool) -> Positive:
        """Read the setting `positive`. `is_declared` is true if a user has listed the classes."""
        raise InputError(f"`positive` names classes, and the task {self.name} has none.")

    def subgroup_metrics(self, classes: Sequence[str]) -> tuple[Metric, ...]:
        """Choose the scores by which subgroups are compared, if there is no `positive`."""
        return (self.headline,)

    def grade_metrics(self, classes: Sequence[str], is_declared: bool) -> tuple[Metric, ...]:
        """List the further scores that these classes have, if they are ordered."""
        return ()

    def by_patient(self, predictions: Predictions) -> Predictions | None:
        """Make one example of each patient's, if that means something for this task."""
        return None

    def most_labels(self, n_classes: int) -> int:
        """Bound the number of classes that one example counts in."""
        return 1

    # Predictions

    def is_binary(self, n_classes: int) -> bool:
        """Say whether one threshold on one output decides the prediction."""
        return False

    def require_threshold(self) -> None:
        """Raise an InputError unless an export can store a threshold."""
        raise InputError(f"a threshold is for classes, and this model is for {self.name}.")

    def prediction_columns(
        self,
        logits: "Tensor",
        classes: Sequence[str],
        threshold: Threshold | None = None,
        with_probabilities: bool = False,
        positive: Sequence[str] = (),
    ) -> Columns:
        """Make the columns that `fl-sim predict` prints for a batch."""
        if with_probabilities:
            raise InputError(f"a model for {self.name} gives no probabilities.")
        return dict(zip(classes, logits.double().round(decimals=6).T.tolist(), strict=True))

    def mask_from(self, logits: "Tensor", size: tuple[int, ...]) -> np.ndarray:
        """Turn one image's logits into its mask, if the task `predicts_masks`."""
        raise NotImplementedError

    def evaluation_columns(self, predictions: Predictions, classes: Sequence[str]) -> Columns:
        """Make the columns of predictions.csv, which set predictions beside their targets."""
        targets = predictions.labels.reshape(predictions.images, -1)
        columns: Columns = {}
        for at, name in enumerate(classes):
            columns[name] = targets[:, at].astype(float).round(6).tolist()
            columns[f"predicted {name}"] = predictions.logits[:, at].astype(float).round(6).tolist()
        return columns

    def mistakes(
        self, predictions: Predictions, classes: Sequence[str]
    ) -> Sequence[tuple[int, str]] | None:
        """List the wrong examples with a caption, worst first. None means no such page."""
        return None

    # Reports and model cards. These import late, since drawing is slow to load.

    def overlays(
        self, predictions: Predictions, cache: ImageCache, classes: Sequence[str]
    ) -> list["Part"]:
        """Draw some predictions over their images."""
        return []

    def report(
        self, results: EvaluationResults, overall_label: str = "All the clients"
    ) -> "ScoreReport":
        from fl_sim.reports.score_report import ScoreReport

        return ScoreReport(results, overall_label)

    def card_tables(
        self, scores: AnyScores, scored_on: str, at_threshold: bool, kind: ExampleKind
    ) -> list["Table"]:
        from fl_sim.reports.score_report import metric_table

        assert isinstance(scores, MetricScores)
        return [metric_table(f"Scores on test {kind}s", self.reported_metrics, {scored_on: scores})]

    def card_scores(self, state: MetricState, classes: Sequence[str]) -> AnyScores:
        """Assess a model for its card, without any score that would mislead."""
        return self.assess(state, classes)

    def card_warnings(self, state: MetricState, classes: Sequence[str]) -> list[str]:
        return []

    def card_limitations(self) -> list[str]:
        return []

    def describe_prediction(self, point: OperatingPoint | None, is_summed: bool) -> tuple[str, str]:
        """Tell a card's reader what the network returns, and how to get an answer from that."""
        return "It returns one number for each target.", "Those numbers are the predictions."

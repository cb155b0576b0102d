"""Segmentation: a class for each pixel, trained by cross-entropy plus Dice.

The first class is the background, and the others are the structures.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.selections import (
    ClientData,
    Selection,
    are_class_numbers,
    require_known_classes,
    whole,
)
from fl_sim.data.sources.listing import Entries, Labels, Listing
from fl_sim.data.sources.mask_folders import mask_entries
from fl_sim.data.sources.masks import BACKGROUND
from fl_sim.io.tables import Table as DataTable
from fl_sim.metrics import mask_measurements
from fl_sim.metrics.assessment import AnyScores, MaskScores, assess_masks
from fl_sim.metrics.mask_measurements import Measurements
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.segmentation import (
    DICE,
    DICE_OF_EVERYTHING,
    EXAMPLES,
    FALSE_ALARMS,
    HD95,
    IOU,
    MISSES,
    MaskLayout,
)
from fl_sim.metrics.state import MetricState, Predictions, pooled
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.protocol.evaluation import Scores
from fl_sim.protocol.job import ExampleKind, Job
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.tasks.comparison import Comparison
from fl_sim.tasks.task import Columns, Task
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing, plural
from fl_sim.utils.names import name_key, natural_order

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fl_sim.reports.page import Part
    from fl_sim.reports.score_report import ScoreReport
    from fl_sim.reports.table_formats import Table
    from fl_sim.training.method import Method

_USEFUL_DICE = 50
_MAX_FALSE_ALARM_RATE = 50
_METHODS = (
    "fedavg, fedprox, fedbn, fedrep, apfl, ditto, lora, ffa-lora, fedsa-lora, fedperfix, "
    "fedperfix-prefix-only, fedperfix-free-prefix, and a2xp with form=prefix"
)


class MaskComparison(Comparison):
    """Models that segment are judged by their Dice."""

    metric = DICE
    settings: ClassVar[Mapping[str, Any]] = {"select_by": "dice"}
    preset = "segmentation"
    terms = (
        "Dice is the overlap, in percent, of a predicted outline with the true one: 0 is none, and "
        "100 is perfect. It is averaged over the images that have the structure."
    )
    without_skill = "marking the whole image"
    why_unscored = "no test image has a structure"

    def chance(self, metric: Metric, state: MetricState) -> float:
        # A site with a privacy limit does not say how large its structures are.
        return _USEFUL_DICE if is_noised(state) else DICE_OF_EVERYTHING.value(state) or 0

    def beats_chance(self, sites: Sequence[MetricState]) -> bool:
        dice = DICE.estimate(*sites) if sites else None
        state = next(filter(is_noised, sites), None) or (pooled(sites) if sites else None)
        return bool(dice and state and dice.low > self.chance(DICE, state))

    def describe(self, state: MetricState, classes: Sequence[str]) -> str:
        text = "it misses {:,} of the {:,} structures".format(*MISSES.events(state))
        alarms, absent = FALSE_ALARMS.events(state)
        return (
            f"{text}, with false alarms for {alarms:,} of {absent:,} absent ones"
            if absent
            else text
        )

    def never_predicted(self, state: MetricState) -> str:
        never = _never_found(state)
        return f"{never.sum()} of the {len(never)} structures" if never.any() else ""


class Segmentation(Task):
    """The task whose target for each image is a mask."""

    name = "segmentation"
    target_role = "mask"
    metrics = (DICE, IOU, HD95, MISSES, FALSE_ALARMS)
    comparison = MaskComparison()
    exact_tables = "sums of the scores and of their products, and counts of misses and false alarms"
    noised_tables = "sums of Dice, and counts of structures and of false alarms"
    pools_bags = False
    predicts_masks = True
    freezes_backbone = True

    # Settings

    def complete_classes(self, classes: Sequence[str]) -> tuple[str, ...]:
        """Put the background first, unless the list has it."""
        if not classes or _is_background(classes[0]):
            return tuple(classes)
        if any(map(_is_background, classes)):
            raise InputError("the background must be first in `classes`, or be left out.")
        return "0" if all(map(str.isdecimal, classes)) else BACKGROUND, *classes

    def order_classes(self, names: set[str]) -> tuple[str, ...]:
        return tuple(sorted(natural_order(names), key=lambda name: not _is_background(name)))

    def check_settings(self, settings: Settings) -> None:
        super().check_settings(settings)
        if settings.starts_in_closed_form:
            raise InputError("segmentation has no closed-form head. Leave out `head-init`.")
        if isinstance(settings.slices, int) or len(settings.axes) > 1:
            raise InputError("a volume's mask needs all its `slices`, along one of the `axes`.")
        if settings.pooling != "mean":
            raise InputError("each image has a mask of its own. Leave out `pooling`.")
        if settings.class_weights != "none":
            raise InputError("the Dice loss already weighs structures alike. Drop `class-weights`.")

    def check_method(self, method: "Method", settings: Settings) -> None:
        if method.segmentation:
            return
        remedy = f"Choose from: {_METHODS}. For each site by itself, set `scope` to alone."
        if ":" in settings.method:
            remedy = "If its losses are the trainer's, give it `segmentation = True`."
        raise InputError(f"the method {settings.method} does not take task segmentation. {remedy}")

    # Data

    def list_folders(self, root: Path, settings: Settings) -> Entries:
        return mask_entries(root, settings)

    def check_arrays(self, data: str) -> None:
        raise InputError(f"task = segmentation needs files of images and masks, and not {data}.")

    def read_table(self, table: DataTable) -> tuple[Labels, list[Diagnostic]]:
        """Read the paths of each row's masks. Several are joined by |."""
        cells = table.required_cells("mask")
        return [tuple(path.strip() for path in cell.split("|")) for cell in cells], []

    def listing(
        self, classes: list[str], labels: Sequence[Sequence[int]], splits: np.ndarray
    ) -> Listing:
        has_class = [np.isin(np.arange(len(classes)), own) for own in labels]
        return Listing.from_label_matrix(classes, np.array(has_class), splits)

    def output_names(self, images: ImageCache, settings: Settings) -> tuple[str, ...]:
        classes = self.complete_classes(settings.classes) or tuple(images.classes)
        self.check_labels(images, classes, settings.data, settings)
        if len(images.classes) < 2:
            raise InputError(f"all the masks in {settings.data} are empty.")
        if len(classes) == len(images.classes) + 1 == 3:
            raise InputError(
                f"`classes` names two structures, and the masks have one. Name only that, or call "
                f"the first class {BACKGROUND}."
            )
        return classes

    def check_output_names(self, names: Sequence[str]) -> None:
        if len(names) < 2:
            raise InputError("classes should have the background and at least one structure.")

    def check_labels(
        self, images: ImageCache, classes: Sequence[str], origin: str, settings: Settings
    ) -> None:
        highest = int(images.classes[-1]) if are_class_numbers(classes, images.classes) else 0
        if settings.classes and highest >= len(classes):
            raise InputError(
                f"the masks in {origin} have the labels {listing(images.classes[1:], most=16)}, "
                f"and `classes` names only those up to {len(classes) - 1}. It needs a name for "
                "each number from 1, even one that no mask has. Or leave it out."
            )
        require_known_classes(images, classes, origin, settings)

    def split_diagnostics(
        self,
        images: ImageCache,
        clients: dict[str, ClientData],
        classes: tuple[str, ...],
        settings: Settings,
    ) -> Iterator[Diagnostic]:
        def held(selection: Selection) -> set[str]:
            return {classes[label] for label in selection.of_each_class(classes)[1]}

        if are_class_numbers(classes, images.classes) and len(classes) > 2:
            names = listing((f"{at} is {name}" for at, name in enumerate(classes) if at), most=16)
            yield Diagnostic.note("structure-names", f"in the masks, {names}.")
        trained = set().union(*(held(data["train"]) for data in clients.values()))
        untrained = [name for name in classes[1:] if name not in trained]
        if untrained:
            text = f"no training mask has {listing(untrained)}. Check the order of `classes`."
            yield Diagnostic.warning("untrained-structures", text)
        elif settings.has_named_clients:
            yield from _diagnose_sites({name: held(whole(own)) for name, own in clients.items()})

    def site_diagnostics(self, held: Mapping[str, Sequence[str]], job: Job) -> Iterator[Diagnostic]:
        yield from _diagnose_sites({site: set(names) for site, names in held.items()})

    def describe_outputs(self, names: Sequence[str]) -> str:
        return (
            f"with masks of the {plural('structure', len(names) - 1)} {listing(names[1:], most=16)}"
        )

    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray:
        """Mark the classes that each image has. The masks themselves are read by the batch."""
        return images.label_matrix(classes)

    # The model and its training

    def with_head(self, network: "nn.Module", job: Job) -> "nn.Module":
        from fl_sim.models.naming import is_own
        from fl_sim.models.segmentation import name_head, with_decoder

        convert = name_head if is_own(job.settings.model) else with_decoder
        return convert(network, len(job.classes))

    def check_output(self, output: object, job: Job) -> None:
        shape = tuple(getattr(output, "shape", ()))
        if len(shape) != 4 or shape[:2] != (1, len(job.classes)):
            given = f"outputs shaped {shape}" if shape else f"a {type(output).__name__}"
            raise InputError(
                f"{job.settings.model} gives {given}, and not a map of logits shaped (images, "
                f"{len(job.classes)}, height, width), whose first channel is the background."
            )

    def blank_targets(self, examples: int, outputs: int, image_size: int) -> np.ndarray:
        return np.zeros((examples, image_size, image_size), np.int64)

    def loss(self, logits: "Tensor", targets: "Tensor", weights: "Tensor | None") -> "Tensor":
        from fl_sim.models.dice_loss import mask_loss

        return mask_loss(logits, targets, is_separable=False)

    def separable_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        from fl_sim.models.dice_loss import mask_loss

        return mask_loss(logits, targets, is_separable=True)

    # Scoring

    def kept_outputs(
        self, logits: "Tensor", images: Selection, positions: np.ndarray, classes: Sequence[str]
    ) -> np.ndarray:
        pairs = zip(logits, positions, strict=True)
        return np.array([self.measure_example([one], images, at, classes) for one, at in pairs])

    def measure_example(
        self, logits: Iterable["Tensor"], images: Selection, position: int, classes: Sequence[str]
    ) -> np.ndarray:
        """Measure each predicted mask against the true one, at the true one's own resolution."""
        cache, example = images.cache, images.indices[position]
        true = [images.mask(image, classes) for image in cache.images_of(example)]
        predicted = []
        for own, mask in zip(logits, true, strict=True):
            if not own.isfinite().all():
                return np.full(mask_measurements.row_width(len(classes)), np.nan)
            predicted.append(self.mask_from(own, mask.shape))
        _, spacing = cache.slicing_of(example) or (None, None)
        return mask_measurements.measure(predicted, true, len(classes), spacing)

    def mask_from(self, logits: "Tensor", size: tuple[int, ...]) -> np.ndarray:
        from fl_sim.models.segmentation import label_map

        return label_map(logits, size).cpu().numpy()

    def blank_outputs(self, examples: int, outputs: int) -> np.ndarray:
        return np.zeros((examples, mask_measurements.row_width(outputs)))

    def count_outputs(self, kept: np.ndarray) -> int:
        return mask_measurements.count_classes(kept)

    def count_examples(self, state: MetricState) -> int:
        return round(float(EXAMPLES.sums(state)[1][0]))

    def patient_size(self, state: MetricState) -> float:
        return state.images / EXAMPLES.informative_patients([state])

    def class_sizes(self, state: MetricState) -> np.ndarray:
        sizes = state.table(DICE.name).sum(axis=1) if is_noised(state) else DICE.sums(state)[1]
        return np.array([state.images, *sizes.round()], np.int64)

    @property
    def metrics_with_tables(self) -> tuple[Metric, ...]:
        return *self.metrics, DICE_OF_EVERYTHING, EXAMPLES

    @property
    def selectable_metrics(self) -> tuple[Metric, ...]:
        return (DICE,)

    def check_scores(self, scores: Scores) -> None:
        """Allow a client to have no Dice, since all its masks may be empty."""
        super().check_scores(scores | {DICE.name: scores.get(DICE.name) or 0})

    def noised_layout(self, n_classes: int) -> MaskLayout:
        return MaskLayout(self, n_classes)

    def most_labels(self, n_classes: int) -> int:
        return n_classes

    def subgroup_metrics(self, classes: Sequence[str]) -> tuple[Metric, ...]:
        return DICE, FALSE_ALARMS

    def overall(self, state: MetricState, classes: Sequence[str]) -> dict[str, Any]:
        return super().overall(state, classes) | self.overall_by_class(state, classes)

    def overall_by_class(self, state: MetricState, classes: Sequence[str]) -> dict[str, Any]:
        per_class = {
            name: {metric.name: metric.of_structure(at).value(state) for metric in self.metrics}
            for at, name in enumerate(classes[1:])
        }
        return {"per_class": per_class}

    def assess(self, state: MetricState, classes: Sequence[str]) -> MaskScores:
        return assess_masks(state, classes)

    def result_warnings(
        self, overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
    ) -> list[str]:
        return self.evaluation_warnings(overall, plan.job.classes)

    def card_warnings(self, state: MetricState, classes: Sequence[str]) -> list[str]:
        return self.evaluation_warnings(state, classes)

    def evaluation_warnings(self, state: MetricState, classes: Sequence[str]) -> list[str]:
        dice, alarms = DICE.estimate(state), FALSE_ALARMS.estimate(state)
        names, warnings = np.array(classes[1:]), []
        if not dice:
            cause = "noise hides it" if is_noised(state) else "no test image has a structure"
            warnings.append(f"there is no Dice, since {cause}.")
        elif _never_found(state).any():
            never = listing(names[_never_found(state)].tolist())
            warnings.append(
                f"the model never finds the structure {never}: no prediction overlaps it."
            )
        elif not is_noised(state) and not self.comparison.beats_chance([state]):
            warnings.append(
                f"the Dice of {dice.value:.1f} is not clearly better than the "
                f"{self.comparison.chance(DICE, state):.1f} of marking the whole image."
            )
        elif dice.value < _USEFUL_DICE:
            warnings.append(f"the Dice is only {dice.value:.1f}, so most outlines are far off.")
        absent = [] if is_noised(state) else names[state.counts[1:] == 0].tolist()
        if dice and absent:
            warnings.append(
                f"no test image has the structure {listing(absent)}, so the Dice leaves it out. "
                "Check that the masks' values mean what the model's classes do."
            )
        if alarms and alarms.value > _MAX_FALSE_ALARM_RATE:
            warnings.append(
                f"the model draws a structure in {alarms.value:.0f}% of the test images that lack "
                "it, which the Dice does not show."
            )
        return warnings

    # Predictions, reports and model cards

    def evaluation_columns(self, predictions: Predictions, classes: Sequence[str]) -> Columns:
        masks = Measurements(predictions.logits)
        scored = {metric: metric.scored(predictions) for metric in (DICE, IOU, HD95)}
        columns: Columns = {}
        for at, name in enumerate(classes[1:]):
            of = f" of {name}" if len(classes) > 2 else ""
            for metric, (values, counts) in scored.items():
                columns[metric.name + of] = [
                    round(value, 4) if count else ""
                    for value, count in zip(values[:, at].tolist(), counts[:, at], strict=True)
                ]
            columns[f"true pixels{of}"] = masks.true[:, at].astype(int).tolist()
            columns[f"predicted pixels{of}"] = masks.predicted[:, at].astype(int).tolist()
        return columns

    def overlays(
        self, predictions: Predictions, cache: ImageCache, classes: Sequence[str]
    ) -> list["Part"]:
        from fl_sim.reports.overlays import case_galleries

        return case_galleries(predictions, cache, classes)

    def report(
        self, results: EvaluationResults, overall_label: str = "All the clients"
    ) -> "ScoreReport":
        from fl_sim.reports.segmentation_report import SegmentationReport

        return SegmentationReport(results, overall_label)

    def card_tables(
        self, scores: AnyScores, scored_on: str, at_threshold: bool, kind: ExampleKind
    ) -> list["Table"]:
        from fl_sim.reports.segmentation_report import scores_table, structure_table

        assert isinstance(scores, MaskScores)
        overall = scores_table(f"Scores on test {kind}s", {scored_on: scores}, kind)
        return [overall, structure_table(scores, kind)]

    def describe_prediction(self, point: OperatingPoint | None, is_summed: bool) -> tuple[str, str]:
        return (
            "It returns a map of logits for each class, shaped (images, classes, height, width).",
            "Resize the maps bilinearly to the image's own size, and give each pixel the class "
            "with the greatest logit. The first class is the background.",
        )


def _is_background(name: str) -> bool:
    return name_key(name) in (BACKGROUND, "0")


def _diagnose_sites(held: Mapping[str, set[str]]) -> Iterator[Diagnostic]:
    everything = set().union(*held.values())
    lacking = [
        f"{site} has no {listing(natural_order(everything - names))}"
        for site, names in held.items()
        if names != everything
    ]
    if lacking:
        text = (
            f"the sites' masks have different structures: {listing(lacking)}. Check that each "
            "value means the same everywhere, and that no site has left a structure undrawn."
        )
        yield Diagnostic.warning("site-structures", text)


def _never_found(state: MetricState) -> np.ndarray:
    """Mark the structures that some images have, and that no prediction overlaps."""
    if is_noised(state):
        return np.zeros(len(state.counts) - 1, bool)
    totals, counts = DICE.sums(state)
    return np.asarray((counts > 0) & (totals == 0))

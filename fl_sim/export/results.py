"""How the model that is being exported fared, and the threshold that follows from that."""

from dataclasses import dataclass, replace
from typing import Any

from fl_sim.data.selections import Selection, load_selections
from fl_sim.export.description import Facts
from fl_sim.metrics.assessment import Assessment, MetricScores
from fl_sim.metrics.state import MetricState
from fl_sim.metrics.thresholds import OperatingPoint, at_threshold, operating_point
from fl_sim.privacy.statement import model_card_guarantee
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER, SplitSizes
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import is_tallied, results_of, scored_of
from fl_sim.server.state import State
from fl_sim.settings.layers import format_value
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.names import name_key

_TRAINING = """method method-args aggregator scope model weights head-init rounds local-epochs
batch-size lr class-weights seed""".split()  # noqa: SIM905
_BY_GRADIENT = {"aggregator", "rounds", "local-epochs", "batch-size", "lr"}
_MOST_SHORTFALL = 15  # points of sensitivity that the validation images may leave in doubt


@dataclass(frozen=True)
class Wanted:
    sensitivity: float
    """In percent."""
    positive: str | None


@dataclass(frozen=True)
class Results:
    images: SplitSizes
    scored_on: str
    test: MetricState | None = None
    validation: MetricState | None = None
    noised_sizes: bool = False

    def described(self, job: Job, wanted: Wanted | None, unit: str = "") -> dict[str, Any]:
        """As fields of a Description. `unit` is empty if it was also trained without noise."""
        written = job.portable().settings.as_written()
        unused = _BY_GRADIENT if job.settings.method == "closed-form" else ()
        point = self._point(job, wanted) if wanted else None
        facts = Facts(
            training={key: format_value(written[key]) for key in _TRAINING if key not in unused},
            clients=len(job.clients),
            images=self.images.model_copy(update={"class_counts": {}}),
            scored_on=self.scored_on,
            scores=self._scores(job, point),
            at_threshold=bool(point),
            noised_sizes=self.noised_sizes,
            privacy=model_card_guarantee(job, unit),
        )
        return {"facts": facts, "operating_point": point}

    def doubts(self, job: Job) -> list[str]:
        doubts = []
        if self.test and is_tallied(job):
            doubts += self.test.task.card_warnings(self.test, job.classes)
        if job.settings.method_args.get("mixing") == "random":
            doubts.append("mixing=random draws anew, so no two predictions or scores will agree.")
        return doubts

    def _scores(self, job: Job, point: OperatingPoint | None) -> Assessment | MetricScores | None:
        if not (self.test and is_tallied(job)):
            return None
        test = self.test
        if point:
            test = at_threshold(test, job.classes.index(point.positive), point.threshold)
        return test.task.card_scores(test, job.classes)

    def _point(self, job: Job, wanted: Wanted) -> OperatingPoint:
        classes = job.classes
        task_for(job.settings).require_binary(len(classes))
        keys = list(map(name_key, classes))
        if name_key(positive := wanted.positive or "") not in keys:
            raise InputError(
                (f"there is no class '{positive}'. " if positive else "")
                + f"--positive names the class to detect. {suggestion('', classes)}"
            )
        label = keys.index(name_key(positive))
        if not (self.validation and self.validation.counts[label]):
            raise InputError(self._why_none(classes[label]))
        return operating_point(classes, label, wanted.sensitivity, self.validation, self.test)

    def _why_none(self, positive: str) -> str:
        start = "a threshold is chosen on validation images, and "
        if self.noised_sizes:
            return f"{start}sites with a privacy limit send too little of those. Export on a site."
        if self.validation or not self.images.n_val:
            return (
                f"{start}this model has none of '{positive}'. If its clients hold that class, "
                "train with a larger `val-fraction`."
            )
        return (
            f"{start}there are no results of this model on them. If each client changes the model, "
            "give --client. A run that is unfinished, or from release 0.1.0, kept none."
        )


def doubts_about(point: OperatingPoint | None) -> list[str]:
    found = point.validation["sensitivity"] if point else None
    if not (point and found) or found.low >= point.wanted_sensitivity - _MOST_SHORTFALL:
        return []
    return [
        f"the threshold rests on {point.validation_positives} validation images of "
        f"'{point.positive}', so its true sensitivity may be as low as {found.low:.0f}%."
    ]


def in_run(folder: RunFolder, state: State, client: str, was_scored: bool) -> Results:
    """`was_scored` is false if each client changed this model before scoring it."""
    plan = state.plan
    if client != SERVER:
        test, val = (scored_of(folder, state, client, split) for split in ("test", "val"))
        return Results(plan.split_sizes[client], client, test, val)
    counts = {
        key: sum(getattr(held, key) for held in plan.split_sizes.values())
        for key in ("n_train", "n_val", "n_test")
    }
    results = Results(SplitSizes.model_validate(counts), "", noised_sizes=bool(plan.job.sizes))
    found = results_of(folder, state)
    results = replace(results, validation=found.validation if found and was_scored else None)
    if plan.server.n_test:
        name = f"{plan.settings.target}, an unseen domain"
        return replace(results, scored_on=name, test=scored_of(folder, state, SERVER, "test"))
    was_scored &= not plan.phase_at(state.round)[0].on_server  # clients scored their own experts
    overall = found.overall if found and was_scored else None
    return replace(results, scored_on="All the clients", test=overall)


def images_in_run(folder: RunFolder, state: State, client: str) -> dict[str, list[Selection]]:
    """Give by split the images that a model is judged on, as far as this machine holds them."""
    plan, everyone = state.plan, load_selections(folder.split_file)
    if client != SERVER:
        return {split: [everyone[client][split]] for split in ("val", "test")}
    images = {}
    for split in ("val", "test"):
        parties = [SERVER] if len(everyone[SERVER].get(split, ())) else plan.split_sizes
        images[split] = [everyone[name][split] for name in parties if name in everyone]
    return images

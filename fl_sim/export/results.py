"""How the model that is being exported fared, and the threshold that follows from that."""

from dataclasses import dataclass, replace
from typing import Any

from fl_sim.basics.errors import InputError, suggestion
from fl_sim.basics.names import name_key
from fl_sim.clinical.evaluation import assess
from fl_sim.clinical.evidence import Evidence
from fl_sim.clinical.thresholds import OperatingPoint, operating_point
from fl_sim.export.description import Facts
from fl_sim.privacy.statement import for_model_card
from fl_sim.protocol.plan import SERVER, Holding, Job
from fl_sim.runs.findings import findings_of, is_tallied, scored_of
from fl_sim.runs.folder import RunFolder
from fl_sim.server.state import State
from fl_sim.settings.layers import shown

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
    images: Holding
    scored_on: str
    test: Evidence | None = None
    validation: Evidence | None = None
    noised_sizes: bool = False

    def described(self, job: Job, wanted: Wanted | None, unit: str = "") -> dict[str, Any]:
        """As fields of a Description. `unit` is empty if it was also trained without noise."""
        written = job.portable().settings.as_written()
        unused = _BY_GRADIENT if job.settings.method == "closed-form" else ()
        facts = Facts(
            training={key: shown(written[key]) for key in _TRAINING if key not in unused},
            clients=len(job.clients),
            images=self.images.model_copy(update={"class_counts": {}}),
            scored_on=self.scored_on,
            scores=assess(self.test, job.classes) if self.test and is_tallied(job) else None,
            noised_sizes=self.noised_sizes,
            privacy=for_model_card(job, unit),
        )
        return {"facts": facts, "operating_point": wanted and self._point(job, wanted)}

    def _point(self, job: Job, wanted: Wanted) -> OperatingPoint:
        if job.settings.is_multi_label:
            raise InputError(
                "a threshold is for two classes, and this model is multi-label. For thresholds of "
                "your own, `fl-sim predict --probabilities` gives each finding's probability."
            )
        if len(classes := job.classes) != 2:
            raise InputError(f"a threshold is for two classes, and this model has {len(classes)}.")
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
        return Results(plan.holdings[client], client, test, val)
    counts = {
        key: sum(getattr(held, key) for held in plan.holdings.values())
        for key in ("n_train", "n_val", "n_test")
    }
    results = Results(Holding.model_validate(counts), "", noised_sizes=bool(plan.job.sizes))
    if not (found := findings_of(folder, state)):
        return results
    results = replace(results, validation=found.validation if was_scored else None)
    was_scored &= not plan.phase_at(state.round)[0].on_server  # clients scored their own experts
    if found.target:
        name = f"{plan.settings.target}, an unseen domain"
        return replace(results, scored_on=name, test=found.target)
    return replace(results, scored_on="All the clients", test=found.overall if was_scored else None)

"""Scoring models on real sites, which send back only sums."""

from collections.abc import Iterator, Sequence

from fl_sim.metrics.noised import NoisedState
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import MetricState
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.queries import Cohort, LeftOut, PutQuery, Query, pack_models, weights_hash
from fl_sim.server.site_details import DetailsReader, unpacked_state
from fl_sim.studies.cohorts import exact_sites_warnings
from fl_sim.studies.evaluate.models import Model
from fl_sim.studies.evaluate.outcome import Outcome, Scored
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.training.inference import threshold_in
from fl_sim.utils.errors import RunError, listing


def score_on_sites(job: Job, models: Sequence[Model], put_query: PutQuery) -> Outcome:
    weights = [model.tensors() for model in models]
    specs = [
        model.spec.model_copy(
            update={"job": model.spec.job.portable(), "weights_hash": weights_hash(tensors)}
        )
        for model, tensors in zip(models, weights, strict=True)
    ]
    replies = dict(
        sorted(put_query("score", job, Query(models=tuple(specs)), pack_models(weights)).items())
    )
    answers = {site: info for site, info in replies.items() if len(info.evaluations) == len(models)}
    if not answers:
        raise RunError("no site has an image that the model was not trained or validated on.")
    scored = []
    for number, model in enumerate(models):
        evaluations = {site: info.evaluations[number] for site, info in answers.items()}
        try:
            scored.append(_scored(job, model, evaluations))
        except (KeyError, ValueError) as error:
            raise RunError(f"a site gave an unreadable answer: {str(error)[:200]}") from error
    cohorts = {site: _cohort(job, site, info, scored[0]) for site, info in answers.items()}
    unchecked = list(_unchecked(models, answers))
    unlike = dict.fromkeys(_unlike_volumes(models, answers))
    warnings = [*unchecked, *unlike, *exact_sites_warnings(job.settings, cohorts)]
    if len(answers) < len(replies):
        empty = [site for site in replies if site not in answers]
        warnings.append(f"{listing(empty)} had no image that the model had not seen.")
    if scored[0].results and scored[0].sites.rows:
        warnings.append(
            f"the overall scores leave out {listing(scored[0].sites.rows)}, whose `min-count` "
            "withholds their sums."
        )
    counts = [info.left_out for info in replies.values() if info.left_out]
    left_out = None
    if len(counts) == len(replies):
        left_out = LeftOut(
            images=sum(one.images for one in counts), patients=sum(one.patients for one in counts)
        )
    return Outcome(job, scored, cohorts, left_out, not unchecked, warnings, notes=[])


def _scored(job: Job, model: Model, evaluations: dict[str, Evaluation]) -> Scored:
    task, outputs = task_for(job.settings), len(job.classes)
    states: dict[str, MetricState] = {}
    for site, evaluation in evaluations.items():
        state: MetricState | None = unpacked_state(evaluation.sums.get("test", {}), task, outputs)
        if "test" in evaluation.noised:
            state = NoisedState.received(evaluation.noised["test"], task.noised_layout(outputs))
        if state:
            states[site] = state
    sites = DetailsReader(job, evaluations, states).read()
    overall = sites.total.everyone.overall if sites.total else None
    if not overall:
        return Scored(model, None, sites)
    results = EvaluationResults(
        job.classes,
        overall,
        states,
        options=score_options(job),
        sites=sites,
        threshold=threshold_in(job, model.spec),
    )
    return Scored(model, results, sites)


def _cohort(job: Job, site: str, info: SiteInfo, scored: Scored) -> Cohort:
    """Return a site's own counts or, under a privacy limit, those that its scores imply."""
    if info.cohort:
        return info.cohort
    state = scored.results.clients.get(site) if scored.results else None
    if not state:
        return Cohort(images=None, patients=None, classes={})
    by_patient = bool(info.limit and info.limit.unit == "patient")
    noise = 0.0
    if isinstance(state, NoisedState):
        noise = float(state.variances[state.layout.units_table].sum() ** 0.5)
    return Cohort(
        images=None if by_patient else state.images,
        patients=state.images if by_patient else None,
        classes=dict(zip(job.classes, state.counts.tolist(), strict=True)),
        noise=noise,
    )


def _unchecked(models: Sequence[Model], answers: dict[str, SiteInfo]) -> Iterator[str]:
    consequence = "If it was, the scores are too high."
    lacking = [site for site, info in answers.items() if info.lacks_earlier_run]
    if lacking:
        yield (
            f"{listing(lacking)} could not check whether the model was trained on the patients "
            f"scored there, since the split of its run is no longer at hand. {consequence}"
        )
    for model in models:
        if any(one.is_onboarded or not one.on_sites for one in model.lineage):
            yield (
                f"the sites could not check whether {model.name} was trained on their patients "
                f"outside their own runs, such as in a simulation. {consequence}"
            )


def _unlike_volumes(models: Sequence[Model], answers: dict[str, SiteInfo]) -> Iterator[str]:
    """Warn of the sites whose volumes are unlike a model's own, or that do not say."""
    for number, model in enumerate(models):
        trained_on = model.spec.job.volumes
        if not trained_on:
            continue
        forms = {site: info.evaluations[number].volumes for site, info in answers.items()}
        for site, form in forms.items():
            if form:
                yield from trained_on.differences(form, f"some of {site}'s data")
        silent = [site for site, form in forms.items() if not form]
        if silent:
            yield (
                f"could not check that the volumes of {listing(silent)} have the model's modality, "
                "plane and channels, since a site with a privacy limit does not say."
            )

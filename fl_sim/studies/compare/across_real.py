"""Scoring models at the real sites that did not train them, as far as the sites' policies allow.

It uses the closed-form candidates of the first fold, and the queries of `fl-sim evaluate`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fl_sim.export.building import add_card, personalized_model, runner_for
from fl_sim.export.from_run import run_model
from fl_sim.export.results import ExportRequest, ModelResults
from fl_sim.export.standalone import ExportedModel
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.results import EvaluationResults
from fl_sim.models.export_format import Origin
from fl_sim.privacy.validation import MIN_SECAGG_SITES
from fl_sim.protocol.checks import check_finite, check_shapes
from fl_sim.runs.execute.executor import Executor
from fl_sim.runs.folder import RunFolder
from fl_sim.studies.compare.across_sites import AcrossSites, UnseenSite
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.evaluate.models import evaluation_job, open_models
from fl_sim.studies.evaluate.on_sites import score_on_sites
from fl_sim.studies.sweep.results import Run
from fl_sim.utils.errors import RunError
from fl_sim.utils.names import file_name

UNSEEN_FOLDER = "unseen"


def across_real_sites(outcome: Outcome, executor: Executor, out: Path) -> AcrossSites:
    plan = outcome.plans[0]
    heads = {one.scope: one.first for one in outcome.completed if one.method == "closed-form"}
    scoring = [site for site in outcome.sites if "evaluate" in plan.allowed.get(site, ())]
    if plan.settings.epsilon:
        return AcrossSites(why_not="on real sites, that would spend more privacy.")
    if heads.keys() != {"federated", "alone"}:
        return AcrossSites(why_not="on real sites, that needs the candidate closed-form.")
    if not scoring:
        return AcrossSites(why_not="no site's policy has `evaluate = true`.")
    sites = _Sites(outcome, executor)
    sharing = [site for site in outcome.sites if "share_model" in plan.allowed.get(site, ())]
    models = {site: sites.own_model(heads["alone"], site) for site in sharing}
    own = {site: sites.scores(model, scoring) for site, model in models.items()}
    borrowed = {
        owner: sites.scores(model, [site for site in scoring if site != owner], all_images=True)
        for owner, model in models.items()
    }
    unseen = {}
    too_few = plan.settings.uses_secagg and len(outcome.sites) <= MIN_SECAGG_SITES
    for site in () if too_few else scoring:
        model = sites.model_without(heads["federated"], site, out / UNSEEN_FOLDER / file_name(site))
        results = sites.results(model, [site])
        if results:
            unseen[site] = UnseenSite(
                images=results.overall.images,
                federated=sites.compared(results, site),
                scores={
                    one.name: one.estimate(results.overall) for one in outcome.task.reported_metrics
                },
                borrowed_from={
                    owner: by_site.get(site) for owner, by_site in borrowed.items() if owner != site
                },
            )
    federated = outcome.results_of(heads["federated"])
    return AcrossSites(
        method="closed-form",
        own=own,
        federated={site: sites.compared(federated, site) for site in outcome.sites},
        unseen=unseen,
        why_not="secure aggregation needs all these sites."
        if too_few
        else "the sites withhold their sums.",
    )


@dataclass(frozen=True)
class _Sites:
    """The real sites of a comparison, and the means to ask them."""

    outcome: Outcome
    executor: Executor

    def own_model(self, alone: Run, site: str) -> ExportedModel:
        """Fetch the weights that a site has trained alone, and make a model of them."""
        plan = alone.state.plan
        tensors = self.executor.fetch_model(plan.job, site)
        round_info = plan.round_info(alone.state.round)
        with runner_for(plan.job, plan.fingerprints["weights"]) as runner:
            try:
                check_shapes(tensors, runner.weights.weight_names("private"), plan.tensors)
                check_finite(tensors)
            except (ValueError, FloatingPointError) as error:
                raise RunError(f"site '{site}' sent an unusable model: {error}") from error
            model = personalized_model(runner, site, round_info, tensors, {}, plan.stored_size)
        results = ModelResults(plan.split_sizes[site], site)
        add_card(model, Origin(run=plan.job.run_id), results, plan.job, ExportRequest())
        return model

    def model_without(self, federated: Run, site: str, out: Path) -> ExportedModel:
        """Run the federated candidate again without one site."""
        update = {"out": str(out), "report": False, "subgroups": ()}
        settings = federated.plan.settings.model_copy(update=update)
        others = [name for name in self.outcome.sites if name != site]
        self.executor.run(self.executor.prepare(settings, others))
        return run_model(RunFolder(out), None, ExportRequest())

    def results(
        self, exported: ExportedModel, sites: Sequence[str], all_images: bool = False
    ) -> EvaluationResults | None:
        """Score a model at some sites, each of which leaves out those who trained in its run."""
        keys = {"federation", "site_timeout", "round_timeout", "positive", "classes"}
        raw = self.outcome.plans[0].settings.model_dump(include=keys)
        (model,) = open_models([exported], raw)
        if all_images:  # the run was alone, so no other site's patients trained this model
            model = replace(model, spec=model.spec.model_copy(update={"runs": ()}))
        job = evaluation_job([model], raw).model_copy(update={"clients": tuple(sites)})
        return score_on_sites(job, [model], self.executor.put_query).scored[0].results

    def scores(
        self, model: ExportedModel, sites: Sequence[str], all_images: bool = False
    ) -> dict[str, Estimate | None]:
        results = self.results(model, sites, all_images) if sites else None
        return {site: self.compared(results, site) for site in sites}

    def compared(self, results: EvaluationResults | None, site: str) -> Estimate | None:
        if not (results and site in results.clients):
            return None
        metric = self.outcome.metric
        is_positive = self.outcome.reads_positive(metric)
        state = results.positive_at(site) if is_positive else results.clients[site]
        return metric.estimate(state) if state else None

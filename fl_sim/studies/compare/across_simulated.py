"""Scoring a simulation's models at the sites that did not train them.

With pretrained weights, the models are closed-form heads, solved here from the cached features.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.data.selections import ClientData, Selection, load_selections, sharing_features, whole
from fl_sim.export.building import runner_for
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import methods
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.job import Job
from fl_sim.studies.compare.across_sites import AcrossSites, ScoresBySite, UnseenSite
from fl_sim.studies.compare.candidates import WITHOUT_NOISE
from fl_sim.studies.compare.folds import score_over_folds
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.sweep.results import Run
from fl_sim.tasks.registry import task_for
from fl_sim.training.fingerprints import weights_fingerprint
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.scoring import predictions_of

BySite = dict[str, Predictions]
"""One model's results on each site's test images."""


@dataclass(frozen=True)
class SiteFeatures:
    """One site's features and targets, by split."""

    features: dict[str, np.ndarray]
    targets: dict[str, np.ndarray]


def solve_head(solver: ClosedFormHead, sites: Sequence[SiteFeatures], classes: int) -> np.ndarray:
    """Solve for the head that a federated run of these sites would end with."""

    def total(uploads: Iterable[Tensors]) -> dict[str, np.ndarray]:
        sums: dict[str, np.ndarray] = {}
        for upload in uploads:
            for name, tensor in upload.items():  # an upload is float32, and their sum float64
                sums[name] = sums.get(name, 0) + tensor.astype(np.float32).astype(np.float64)
        return sums

    shapes = solver.shapes(classes, sites[0].features["train"].shape[1])
    tensors: Tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    with threadpool_limits(1):
        sums = total(
            solver.statistics(s.features["train"], s.targets["train"], classes) for s in sites
        )
        tensors = solver.solved({**tensors, **sums}, "statistics")
        validating = [site for site in sites if len(site.targets["val"])]
        if solver.validates and validating:
            counts = [solver.counts(site.targets["train"], classes) for site in validating]
            losses = total(
                solver.losses(tensors, site.features["val"], site.targets["val"], own)
                for site, own in zip(validating, counts, strict=True)
            )
            tensors = solver.solved({**tensors, **losses}, "losses")
    return tensors["head"]


def across_simulated_sites(outcome: Outcome) -> AcrossSites:
    if outcome.plans[0].settings.weights and outcome.task.has_closed_form_head:
        return _of_heads(outcome)
    cause = "the network is not pretrained"
    if not outcome.task.has_closed_form_head:
        cause = "that takes a run for each site"
    own = [_of_own_models(run) for run in outcome.alone]
    return AcrossSites(
        method=outcome.alone[0].cell.method if outcome.alone else "",
        own={
            site: _by_site(outcome, [fold[site] for fold in own]) for site in outcome.sites if own
        },
        federated={site: outcome.score(outcome.federated, site=site) for site in outcome.sites},
        why_not=f"{cause}. To leave a site out, give `fl-sim run` a `target`.",
    )


@dataclass(frozen=True)
class _Fold:
    """The closed-form heads of one fold."""

    runner: ModelRunner
    run: Run

    @property
    def job(self) -> Job:
        return self.runner.job

    @cached_property
    def data(self) -> dict[str, ClientData]:
        return _clients(self.run)

    @cached_property
    def features(self) -> dict[str, SiteFeatures]:
        phase = next(iter(self.runner.phases.values()))
        assert phase.feature_cache
        by_site = {}
        for site, data in self.data.items():
            cache = phase.feature_cache(site)
            assert cache
            loaders = {split: self.runner.loader(data, split) for split in data}
            by_site[site] = SiteFeatures(
                {
                    split: one.embeddings(self.runner.model, cache).cpu().numpy()
                    for split, one in loaders.items()
                },
                {split: one.targets for split, one in loaders.items()},
            )
        return by_site

    def head(self, sites: Iterable[str]) -> np.ndarray:
        solver = task_for(self.job.settings).closed_form_head(self.job)
        return solve_head(solver, [self.features[site] for site in sites], len(self.job.classes))

    @cached_property
    def own_heads(self) -> dict[str, np.ndarray]:
        return {site: self.head([site]) for site in self.data}

    def on_test_images(self, head: np.ndarray) -> BySite:
        return {
            site: self._predictions(head, self.data[site]["test"], own.features["test"])
            for site, own in self.features.items()
        }

    def on_all_images(self, head: np.ndarray, site: str) -> Predictions:
        """Score a site's images, but for those of a patient who is at another site too."""
        images = whole(self.data[site])
        features = np.concatenate(list(self.features[site].features.values()))
        others = [whole(data).patients() for name, data in self.data.items() if name != site]
        is_unseen = ~np.isin(images.patients(), np.concatenate(others))
        return self._predictions(head, images, features).subset(is_unseen)

    def _predictions(
        self, head: np.ndarray, images: Selection, features: np.ndarray
    ) -> Predictions:
        return predictions_of(self.job, images, features @ head[:, :-1].T + head[:, -1])


def _of_heads(outcome: Outcome) -> AcrossSites:
    heads = [one for one in outcome.completed if one.method == "closed-form"]
    runs = (heads or outcome.completed)[0].runs
    plan = runs[0].plan
    update = {"method": "closed-form", "head_init": "closed-form", "scope": "federated"}
    arguments = plan.settings.method_args if heads and not plan.settings.epsilon else {}
    settings = plan.settings.model_copy(update=update | {"epsilon": None, "method_args": arguments})
    job = plan.job.model_copy(update={"settings": settings, "method_code": "", "noise": {}})
    with runner_for(job, weights_fingerprint(methods.create(settings), job)) as runner:
        folds = [_Fold(runner, run) for run in runs]
        own = {
            site: _by_site(outcome, [fold.on_test_images(fold.own_heads[site]) for fold in folds])
            for site in outcome.sites
        }
        federated = [fold.on_test_images(fold.head(outcome.sites)) for fold in folds]
        unseen = {site: _left_out(outcome, folds[0], site) for site in outcome.sites}
    return AcrossSites(
        method="closed-form" + (WITHOUT_NOISE if plan.settings.epsilon else ""),
        own=own,
        federated=_by_site(outcome, federated),
        unseen=unseen,
    )


def _left_out(outcome: Outcome, fold: _Fold, site: str) -> UnseenSite:
    others = [name for name in outcome.sites if name != site]
    federated = fold.on_all_images(fold.head(others), site)
    metrics = outcome.task.reported_metrics if federated.images else ()
    return UnseenSite(
        images=federated.images,
        federated=_compared(outcome, [federated]),
        scores={metric.name: metric.estimate(federated) for metric in metrics},
        borrowed_from={
            name: _compared(outcome, [fold.on_all_images(fold.own_heads[name], site)])
            for name in others
        },
    )


def _of_own_models(run: Run) -> dict[str, BySite]:
    """Run each site's own model of one fold on every site's test images."""
    state, data = run.folder.reported_state(run.folder.read_state()), _clients(run)
    round_info = state.plan.round_info(state.round)
    tested = {site: own["test"] for site, own in data.items() if len(own["test"])}
    by_owner: dict[str, BySite] = {}
    with runner_for(run.plan.job, run.plan.fingerprints["weights"]) as runner:
        for owner in data:
            tensors, by_owner[owner] = run.folder.tensors_of(state, owner), {}
            for site, images in tested.items():
                runner.weights.load(tensors, tensors)
                logits = runner.predict(
                    owner, round_info, {"train": data[owner]["train"], "test": images}
                )
                by_owner[owner][site] = predictions_of(runner.job, images, logits["test"])
    return by_owner


def _clients(run: Run) -> dict[str, ClientData]:
    parties = load_selections(run.folder.split_file)
    if run.plan.settings.fold:
        parties = sharing_features(parties)
    return {site: parties[site] for site in run.plan.split_sizes}


def _by_site(outcome: Outcome, by_fold: Sequence[BySite]) -> ScoresBySite:
    """Score each site's test images in all the folds, without those that have leaked."""
    scores = {}
    for site in outcome.sites:
        strata = [fold[site] for fold in by_fold if site in fold]
        clean = [one.subset(~np.isin(one.indices, outcome.leaks.indices)) for one in strata]
        scores[site] = _compared(outcome, clean)
    return scores


def _compared(outcome: Outcome, strata: Sequence[Predictions]) -> Estimate | None:
    positive = outcome.positive if outcome.reads_positive(outcome.metric) else None
    states = [positive.merged(one) if positive else one for one in strata if one.images]
    return score_over_folds(outcome.metric, states, len(strata))

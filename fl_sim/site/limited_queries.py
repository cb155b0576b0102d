"""The answers of a site whose policy has `epsilon` to `fl-sim evaluate` and `fl-sim data`.

An answer is one Gaussian release, which is charged to each split that it reads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fl_sim.data.cohort import CohortCounter, table_scales
from fl_sim.data.inventory_cache import decoded
from fl_sim.data.partitions.samples import SPLIT_NAMES
from fl_sim.data.selections import Selection
from fl_sim.io.tensors import Tensors
from fl_sim.metrics.state import Predictions
from fl_sim.privacy.gaussian import add_noise, whole_noise
from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.plan import SplitSizes
from fl_sim.protocol.privacy import Mechanism, NoisedTables
from fl_sim.protocol.queries import unpack_model
from fl_sim.settings.fields import Settings, validate
from fl_sim.site.admission import require_classes
from fl_sim.site.earlier_runs import runs_joined
from fl_sim.site.history import checked_ledger
from fl_sim.site.privacy_budget import SiteBudget
from fl_sim.site.queries import QueryStorage
from fl_sim.site.split import listed_images
from fl_sim.site.stored_replies import Charge
from fl_sim.tasks.registry import noised_table_names, score_options, task_for
from fl_sim.training.inference import require_same_examples
from fl_sim.utils.diagnostics import messages
from fl_sim.utils.errors import InputError


class LimitedQueryStorage(QueryStorage):
    """A site with a privacy limit, as it answers one query."""

    is_limited = True

    @cached_property
    def _budget(self) -> SiteBudget:
        with self._errors_kept_here():
            listed = listed_images(self._state)
        return SiteBudget(self._state, self._policy, listed, self._instruction.job, self._name)

    @property
    def _is_exact(self) -> bool:
        return self._is_scoring and self._policy.exact_scores

    @cached_property
    def _splits(self) -> Sequence[str]:
        """The splits that are read. Scores leave out those that a model may have seen."""
        if "" in self._runs or runs_joined(self._state, self._runs):
            return ("test",)
        return ("val", "test") if self._is_exact else SPLIT_NAMES

    def _require_budget(self) -> None:
        with self._errors_kept_here("ledger"):
            checked_ledger(self._state)
        own_task = validate(self._state.read_info()["settings"]).task
        if self.job.settings.task != own_task:
            raise InputError(f"this site's task is {own_task}, and the request's is another.")
        if self._is_scoring:
            require_classes(self.job, self._budget.listed.split.classes)
        for model in self._models:
            require_same_examples(model.job, self._budget.listed.inventory.examples)
        if not self._is_exact:
            self._policy.require_noise(self.job.settings, "request")
            self._budget.charge_query(self._terms, self._splits)

    def answer(self, received: Tensors) -> SiteInfo:
        if self._instruction.query.is_dry_run:
            return SiteInfo()
        self._announcement = self._describe()
        public = {
            "classes": self._budget.listed.split.classes,
            "lacks_earlier_run": not self._budget.had_same_split(self._runs),
        }
        if self._is_exact:
            names_patients = self._budget.listed.split.unit == "patient"
            predictions = [one for one in self._predictions(received) if one.images]
            evaluations = [self._exact(one, {}, names_patients) for one in predictions]
            return SiteInfo(evaluations=tuple(evaluations)).model_copy(update=public)
        noise: Callable[[Stream], SiteInfo]
        if self._is_scoring:
            noise = partial(self._noised_scores, self._predictions(received))
        else:
            noise = self._noised_statistics()
        cost = Mechanism(noise=whole_noise(self.job.settings), rate=1, steps=1)
        site_info = self._releases.scores_once(
            self._terms, noise, Charge(cost, self._enter), SiteInfo
        )
        limit = self._budget.limit(self._state.read_ledger())
        return site_info.model_copy(update=public | {"limit": limit})

    def _enter(self, release: str) -> None:
        self._charges += self._budget.charge_query(self._terms, self._splits, release)

    # From here on, no failure may depend on a patient.

    def _open(self, settings: Settings, image_size: int) -> tuple[Selection, Selection]:
        """Return the images to read, and a blank one on which the work is tried first."""
        self._errors_may_leak = True
        cache = decoded(self._budget.listed.inventory, settings, task_for(settings), image_size)
        self._not_sent += messages(cache.diagnostics, "warning")
        splits = cache.samples(keep_official_splits=True).splits
        is_read = np.isin(splits, [SPLIT_NAMES.index(name) for name in self._splits])
        isolated = partial(Selection, cache, stated=SplitSizes())
        return isolated(np.flatnonzero(is_read)), isolated(np.array([len(splits) - 1]))

    def _predictions(self, received: Tensors) -> list[Predictions]:
        """Run each model, and leave out the images whose outputs are not finite."""
        networks = [
            self._network(model, unpack_model(received, number))
            for number, model in enumerate(self._models)
        ]
        results = []
        for model, network in zip(self._models, networks, strict=True):
            images, blank = self._open(model.job.settings, model.stored_size)
            tried = self._predict(model, network, blank)
            self._tallies(replace(tried, logits=np.zeros_like(tried.logits)))
            predictions = self._predict(model, network, images)
            results.append(predictions.subset(np.isfinite(predictions.logits).all(axis=1)))
        return results

    def _tallies(
        self, predictions: Predictions
    ) -> dict[str, Callable[[float, Stream], NoisedTables]]:
        """Count one model's results, and return a function that noises each set of tables."""
        positive = score_options(self.job).positive
        states = {"test": predictions}
        if positive and positive.merged_task:
            states["positive"] = positive.merged(predictions)
        noisers: dict[str, Callable[[float, Stream], NoisedTables]] = {}
        for name, state in states.items():
            layout = state.task.noised_layout(state.outputs)
            tables = layout.tally(state) if state.images else {}
            noisers[name] = partial(layout.noised, tables, noised_table_names(self.job, "test"))
        return noisers

    def _noised_scores(self, predictions: list[Predictions], stream: Stream) -> SiteInfo:
        tallies = [self._tallies(one) for one in predictions]
        noise = whole_noise(self.job.settings) * math.sqrt(sum(map(len, tallies)))
        evaluations = [
            Evaluation(noised={name: noiser(noise, stream) for name, noiser in noisers.items()})
            for noisers in tallies
        ]
        return SiteInfo(evaluations=tuple(evaluations))

    def _noised_statistics(self) -> Callable[[Stream], SiteInfo]:
        classes = self._budget.listed.split.classes
        images, _ = self._open(self.job.settings, self.job.image_size)
        tables = CohortCounter(images, classes).by_unit()
        scales = table_scales(task_for(self.job.settings).most_labels(len(classes)))
        noise = whole_noise(self.job.settings)

        def release(stream: Stream) -> SiteInfo:
            deviation = noise * math.sqrt(len(tables))
            noised = {
                name: add_noise(table, deviation * scales[name], 1, stream).round(3).tolist()
                for name, table in tables.items()
            }
            return SiteInfo(noised_cohort=NoisedTables(noise=noise, tables=noised))

        return release

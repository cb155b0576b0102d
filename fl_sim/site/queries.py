"""A site's answers to `fl-sim evaluate` and `fl-sim data`, which train nothing."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

from fl_sim.data.cohort import CohortCounter
from fl_sim.data.selections import Selection
from fl_sim.data.split_record import leave_out_seen
from fl_sim.data.subgroups import Subgroups
from fl_sim.io.tensors import Tensors, load_tensors
from fl_sim.methods.registry import create_runner, methods
from fl_sim.metrics.state import Predictions
from fl_sim.models.devices import choose_device
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.queries import LeftOut, ModelSpec, unpack_model, weights_hash
from fl_sim.protocol.sums import pack_counts
from fl_sim.site import run_description
from fl_sim.site.admission import admit_model, require_plain_id, require_weights
from fl_sim.site.approvals import Approvals
from fl_sim.site.details import DetailsWriter, site_subgroups
from fl_sim.site.earlier_runs import split_of_runs
from fl_sim.site.history import SNAPSHOT, past_runs
from fl_sim.site.policy import RefusalError
from fl_sim.site.small_counts import without_small_counts
from fl_sim.site.split import refuse_patients_as_classes
from fl_sim.site.storage import SiteStorage, localized
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.training.inference import (
    compare_examples,
    exported_network,
    open_for,
    output_order,
    predict_for,
)
from fl_sim.training.initial_values import head_names
from fl_sim.training.inputs import open_for_model
from fl_sim.utils.errors import InputError
from fl_sim.utils.seeds import digest

_PERMISSIONS = {
    "score": ("evaluate", "scoring a model"),
    "statistics": ("statistics", "statistics of its data"),
    "model": ("share_model", "its own model to leave"),
}


class QueryStorage(SiteStorage):
    """A site whose policy has no `epsilon`, as it answers one query."""

    @property
    def _is_scoring(self) -> bool:
        return self._instruction.kind == "score"

    @cached_property
    def _models(self) -> list[ModelSpec]:
        """The models to score, with the site's own paths and settings."""
        return [
            model.model_copy(update={"job": localized(model.job, self._state)})
            for model in self._instruction.query.models
        ]

    @property
    def _runs(self) -> list[str]:
        return [run for model in self._models for run in model.runs]

    @cached_property
    def _terms(self) -> str:
        """A hash of all that is asked, by which it is approved and charged."""
        instruction = self._instruction
        models = [
            model.model_dump(mode="json", exclude={"job"}) | model.job.terms()
            for model in instruction.query.models
        ]
        return digest(instruction.kind, instruction.job.terms(), models, instruction.query.run)

    def admit(self) -> None:
        job, policy = self.job, self._policy
        policy.require_allowed(*_PERMISSIONS[self._instruction.kind])
        require_plain_id(job)
        if not job.run_id or any(run.id == job.run_id for run in past_runs(self._state)):
            raise InputError("a request needs an id that no run has had.")
        if bool(self._models) != self._is_scoring:
            raise InputError("the request contradicts its kind.")
        for model in self._models:
            if model.job.settings.task != job.settings.task:
                raise InputError("a model is for another task than the request.")
            admit_model(model.job, policy)
            output_order(job, model)
        if self._is_scoring:
            score_options(job)
        self._require_budget()
        if policy.approve:
            Approvals(self._state).require(self._instruction.job, self._describe, self._terms)
        for model in self._models:  # only now may a method of the site's own be imported
            method = methods.create(model.job.settings, model.job.method_root)
            require_weights(method, model.job, policy)

    def _require_budget(self) -> None:
        """Allow any query, since a site without a limit charges nothing for one."""

    def _describe(self) -> str:
        if self._instruction.kind == "model":
            return run_description.describe_sharing(self._instruction.query.run)
        if not self._is_scoring:
            return run_description.describe_statistics(self.job, self._policy)
        jobs = [model.job for model in self._models]
        return run_description.describe_scoring(self.job, jobs, self._policy)

    def answer(self, received: Tensors) -> SiteInfo:
        """Answer the query. A dry run reads the data, so that faults show before any spends."""
        site_info = SiteInfo()
        if self._is_scoring:
            site_info = self._scores(received)
        elif self._instruction.kind == "statistics":
            site_info = self._statistics()
        if self._instruction.query.is_dry_run:
            return SiteInfo()
        self._announcement = self._describe()
        return site_info

    def own_model(self) -> Tensors:
        """Read the weights that the site trained alone in a run. No other run's may leave."""
        query = self._instruction.query
        if self._instruction.kind != "model" or query.is_dry_run:
            return {}
        tensors, note = load_tensors(self._state.run(query.run) / SNAPSHOT)
        job = localized(Job.model_validate(note["job"]), self._state)
        if job.settings.scope != "alone":
            raise RefusalError("shares only a model that the site has trained alone.")
        runner = create_runner(job, torch.device("cpu"), speedups=False)
        return {
            name: tensors[name].astype(np.float32)
            for name in runner.weights.weight_names("private")
        }

    def _statistics(self) -> SiteInfo:
        with self._errors_kept_here():
            cache, _ = open_for_model(self.job.settings)
            refuse_patients_as_classes(cache, self.job.settings)
        images = Selection(cache, np.arange(cache.shape[0]))
        self._require_enough_patients(images)
        if self._instruction.query.is_dry_run:
            return SiteInfo()
        counter = CohortCounter(images, cache.classes)
        return SiteInfo(cohort=without_small_counts(counter.exact(), counter, self._policy))

    def _scores(self, received: Tensors) -> SiteInfo:
        job = self.job
        record, is_lacking = split_of_runs(self._state, self._runs)
        with self._errors_kept_here():
            caches = [open_for(model) for model in self._models]
            task_for(job.settings).check_labels(
                caches[0], job.classes, job.settings.data, job.settings
            )
            subgroups = site_subgroups(caches[0], job.settings, self._policy)
        for model, cache in zip(self._models, caches, strict=True):
            compare_examples(model.job, cache)  # the server gives the warnings
        indices, left_out = leave_out_seen(caches, record)
        images = Selection(caches[0], indices)
        self._require_enough_patients(images)
        if self._instruction.query.is_dry_run or not len(indices):
            return SiteInfo(left_out=self._disclosed(left_out))
        evaluations = []
        for number, (model, cache) in enumerate(zip(self._models, caches, strict=True)):
            network = self._network(model, unpack_model(received, number))
            predictions = self._predict(model, network, Selection(cache, indices))
            if not np.isfinite(predictions.logits).all():
                raise InputError("the model's outputs are not finite.")
            evaluation = self._exact(predictions, subgroups, "group" in cache.columns)
            evaluations.append(evaluation.model_copy(update={"volumes": cache.volume_form}))
        counter = CohortCounter(images, job.classes)
        return SiteInfo(
            evaluations=tuple(evaluations),
            left_out=self._disclosed(left_out),
            lacks_earlier_run=is_lacking,
            cohort=without_small_counts(counter.counts(), counter, self._policy),
        )

    def _disclosed(self, left_out: LeftOut) -> LeftOut | None:
        return left_out if self._policy.allows_counts([left_out.patients]) else None

    def _require_enough_patients(self, images: Selection) -> None:
        if not self._policy.allows_counts([len(np.unique(images.patients()))]):
            raise RefusalError(
                f"reports no count below {self._policy.min_count}, and it has fewer patients to "
                "use."
            )

    def _network(self, model: ModelSpec, tensors: Tensors) -> nn.Module:
        if weights_hash(tensors) != model.weights_hash:
            raise InputError("the model's weights are not those that the request names.")
        if self._policy.methods is not None:
            _require_frozen_tensors(model, tensors)
        method = methods.create(model.job.settings, model.job.method_root)
        return exported_network(method, model.job, model.phase, model.client, tensors)

    def _predict(self, model: ModelSpec, network: nn.Module, images: Selection) -> Predictions:
        settings = self.job.settings
        torch.set_num_threads(settings.threads)
        return predict_for(self.job, model, network, images, choose_device(settings.device))

    def _exact(
        self, predictions: Predictions, subgroups: Subgroups, names_patients: bool
    ) -> Evaluation:
        writer = DetailsWriter(predictions, score_options(self.job), self._policy)
        details = {"test": writer.write(subgroups, names_patients)}
        if self._policy.min_count > 1:
            return Evaluation(details=details)
        sums = pack_counts(predictions.task.tables(predictions))
        return Evaluation(sums={"test": sums}, details=details)


def _require_frozen_tensors(model: ModelSpec, tensors: Tensors) -> None:
    """Refuse a model that its method could not have made, from the weights that it names.

    Otherwise any network could pass for, say, a closed-form head on accepted weights.
    """
    runner = create_runner(model.job, torch.device("cpu"), speedups=False)
    changed_by_export = head_names(runner) | runner.method.merged_tensors(runner.model).keys()
    names = [name for name in runner.weights.weight_names("frozen") if name in tensors]
    for name, built in runner.weights.read(set(names) - changed_by_export).items():
        sent = tensors[name]
        if sent.shape != built.shape or not np.allclose(sent, built, rtol=1e-4, atol=1e-5):
            raise RefusalError(
                f"accepts {model.job.settings.method}, which leaves some weights as they were, and "
                "this model's are not those."
            )

"""The storage of a site whose policy has `epsilon`. Its limit holds whatever the server sends."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fl_sim.client.storage import Scored, Trained, Work
from fl_sim.data.inventory_cache import decoded
from fl_sim.data.partitions.samples import SPLIT_NAMES
from fl_sim.data.selections import ClientData, Selection, count_for, save_selections
from fl_sim.data.split_record import save_split_record
from fl_sim.io.files import write_text
from fl_sim.io.tensors import Tensors
from fl_sim.metrics.noised_tables import Layout
from fl_sim.privacy.secure_random import KEY_BYTES
from fl_sim.protocol.messages import Instruction, SiteInfo
from fl_sim.protocol.plan import RoundInfo, SplitSizes
from fl_sim.protocol.privacy import Mechanism, NoisedSizes, NoisedTables, Unit
from fl_sim.settings.fields import validate
from fl_sim.site.admission import require_classes, require_planned_round, within_policy
from fl_sim.site.charging import OverspentError
from fl_sim.site.history import checked_ledger, past_runs
from fl_sim.site.policy import RefusalError
from fl_sim.site.privacy_budget import SiteBudget
from fl_sim.site.privacy_ledger import Account
from fl_sim.site.split import listed_images
from fl_sim.site.storage import SiteStorage, site_data
from fl_sim.site.stored_replies import Charge, instruction_name
from fl_sim.tasks.registry import noised_table_names, task_for
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.privacy_costs import dp_sgd_for, score_costs
from fl_sim.training.scoring import predictions_of, score
from fl_sim.utils.diagnostics import messages
from fl_sim.utils.errors import InputError
from fl_sim.utils.seeds import digest


class LimitedStorage(SiteStorage):
    """A site that makes its own split, reserves each run's cost, and noises what it reports."""

    is_limited = True

    @cached_property
    def _budget(self) -> SiteBudget:
        with self._errors_kept_here():
            listed = listed_images(self._state)
        self._not_sent += listed.warnings
        return SiteBudget(self._state, self._policy, listed, self._instruction.job, self._name)

    def _account(self) -> Account | None:
        return self._state.read_ledger().runs.get(self.job.run_id)

    @cached_property
    def _is_inherited(self) -> bool:
        """Whether the run began without this limit, or under fl-sim 0.2.0, and keeps its split."""
        account = self._account()
        return bool(self.job.run_id and account and not account.split)

    def _unit(self) -> Unit:
        return self._budget.listed.split.unit

    # These checks come before any image is opened.

    def _require_budget(self) -> None:
        with self._errors_kept_here("ledger"):
            ledger = checked_ledger(self._state)
        settings = self.job.settings
        own_task = validate(self._state.read_info()["settings"]).task
        if settings.task != own_task:
            raise InputError(f"this site's task is {own_task}, and the run's is {settings.task}.")
        if self._is_inherited:
            self._adopt_inherited_run()
            return
        if settings.subset != 1:
            raise self._policy.over_limit(", on a split of its own. Leave out `subset`.")
        if settings.fold:
            raise self._policy.over_limit(", on a split of its own. Leave out `folds`.")
        if settings.select_by == "loss" and not self._policy.exact_scores:
            raise self._policy.over_limit(", and sends no loss. Choose another `select-by`.")
        if not (self.job.run_id and self.job.run_id in ledger.runs):
            self._budget.require_room(ledger)

    def _has_finished(self) -> bool:
        return any(run.id == self.job.run_id and run.finished for run in past_runs(self._state))

    def _adopt_inherited_run(self) -> None:
        """End an inherited run that is over, or else bind it to the first settings that arrive.

        Its split may have to be made again, and each attempt with other settings would let the
        server query the data.
        """
        folder = self.folder(self._name)
        if self._has_finished() or not (folder / "split.json").exists():
            self.finished()
            return
        terms = digest(self._instruction.job.terms())
        if not (folder / "terms").exists():
            write_text(folder / "terms", terms)
        if (folder / "terms").read_text() != terms:
            raise RefusalError("binds a run to its terms, and this run's have changed.")

    def _require_sizes(self, sizes: NoisedSizes) -> None:
        counts = (sizes.train, sizes.val, sizes.test)
        min_samples = self.job.settings.min_samples
        if not self._policy.allows_counts(counts):
            raise RefusalError(
                f"reports no count below {self._policy.min_count}, and one of its splits is "
                "smaller, by its noised size."
            )
        if sum(counts) < min_samples:
            raise RefusalError(
                f"gives it a noised size of {sum(counts)}, which is below min-samples "
                f"({min_samples}). Lower `min-samples`."
            )

    def site_info(self, runner: ModelRunner | None) -> SiteInfo:
        classes = self._budget.listed.split.classes
        if runner is None:  # the site's own image size would reveal that of its largest image
            kind = self._budget.listed.inventory.examples
            return SiteInfo(classes=classes, image_size=self.job.image_size, examples=kind)
        require_classes(self.job, classes)
        account = self._account()
        if account and account.ended and self.job.settings.uses_secagg and not self._has_finished():
            # Secure aggregation needs every site, so the others must spend no more on this run.
            raise RefusalError(
                "binds a run to its terms, and this run has ended here. Choose another `out`."
            )
        site_info = self._model_info(runner)
        sizes = None
        if not self.job.run_id:  # a run that resumes has its sizes
            self._open_images()  # first, so that a site with unreadable data spends nothing
            release = self._budget.release_sizes()
            self._charges.append(release.id)
            sizes = release.sizes
            self._require_sizes(sizes)
        limit = self._budget.limit(self._state.read_ledger())
        update = {"classes": classes, "sizes": sizes, "limit": limit}
        return site_info.model_copy(
            update=update | {"lacks_earlier_run": self._lacks_earlier_run(runner)}
        )

    def _lacks_earlier_run(self, runner: ModelRunner) -> bool:
        runs = [ancestor.run for ancestor in self.job.ancestors]
        return not self._budget.had_same_split(runs) or self.earlier_private(runner) is None

    def earlier_private(self, runner: ModelRunner) -> Tensors | None:
        """Use earlier private tensors only if this limit has covered their training.

        Any others depend on the patients without noise, and would carry that into each gradient.
        """
        runs = [ancestor.run for ancestor in self.job.ancestors[-1:]]
        if not self._budget.had_same_split(runs):
            return None
        return super().earlier_private(runner)

    def reserve(self, runner: ModelRunner) -> None:
        if self._is_inherited:
            account = self._account()
            is_over = account is not None and account.ended
            units = 1 if is_over else count_for(self._data, self.job.settings).training_units
        else:
            require_classes(self.job, self._budget.listed.split.classes)
            if self._name not in self.job.sizes:
                raise RefusalError("needs a run to go by the sizes that this site has released.")
            self._require_sizes(self.job.sizes[self._name])
            units = self.job.sizes[self._name].train
        self._budget.reserve(runner, units)

    def _require_terms(self, runner: ModelRunner, received: Tensors) -> None:
        """Refuse a round, or tensors, that the run's reservation does not cover."""
        instruction = self._instruction
        assert instruction.round_info is not None
        require_planned_round(instruction, runner)
        # With a crafted tensor of statistics, an overflow in secure aggregation could leak data.
        phase = runner.phases[instruction.round_info.phase]
        if received.keys() - set(runner.weights.received_by(self._name, phase)):
            raise RefusalError("binds a run to its terms, and this round has other tensors.")
        self.reserve(runner)
        account = self._account()
        assert account is not None
        if account.ended and not (account.terms and self._is_catching_up(instruction, received)):
            raise RefusalError("binds a run to its terms, and this run has ended.")

    def _is_catching_up(self, instruction: Instruction, received: Tensors) -> bool:
        """Say whether this is an ended run's final evaluation, either missed or repeated."""
        is_final = instruction.round_info is not None and instruction.round_info.final
        if instruction.kind != "evaluate" or not is_final:
            return False
        file = self._final_instruction_file
        return not file.exists() or file.read_text() == instruction_name(instruction, received)

    @property
    def _final_instruction_file(self) -> Path:
        return self.folder(self._name) / "final-task"

    def finished(self) -> None:
        super().finished()
        # A site that has missed the final evaluation is asked again when the run is resumed.
        owes_scores = (
            self._instruction.kind == "finish" and not self._final_instruction_file.exists()
        )
        with self._errors_kept_here("ledger"), self._state.editing_ledger() as ledger:
            ledger.end(self._instruction.job.run_id, keep=("val", "test") if owes_scores else ())

    # From here on, no failure may depend on a patient.

    def _open_images(self) -> ClientData:
        self._errors_may_leak = True
        inventory = self._budget.listed.inventory
        images = decoded(
            inventory, self.job.settings, task_for(self.job.settings), self.job.image_size
        )
        self._not_sent += messages(images.diagnostics, "warning")
        splits = images.samples(keep_official_splits=True).splits
        return {
            name: Selection(images, np.flatnonzero(splits == code))
            for code, name in enumerate(SPLIT_NAMES)
        }

    @cached_property
    def _data(self) -> ClientData:
        if self._is_inherited:
            self._errors_may_leak = True
            data = site_data(self.job, self._state, self.folder(self._name))
            require_classes(self.job, tuple(data["train"].cache.classes))
            stated = count_for(data, self.job.settings)  # the server has had these already
        else:
            data = self._open_images()
            stated = SplitSizes.from_noised(self.job.sizes[self._name], self._unit())
        return {name: replace(selection, stated=stated) for name, selection in data.items()}

    @property
    def _dry_run_data(self) -> ClientData:
        """One image, on which the work is tried before anything is charged.

        A network that fails on every image must fail here, and not only when a patient is sampled.
        """
        cache = self._data["train"].cache
        image = Selection(cache, np.array([len(cache.labels) - 1]), SplitSizes(n_train=1))
        return {"train": image, "test": image}

    def release(self, runner: ModelRunner, client: str, received: Tensors, work: Work) -> Trained:
        round_info = self._instruction.round_info
        assert round_info is not None
        self._require_terms(runner, received)
        runner.train(client, round_info, self._dry_run_data, bytes(KEY_BYTES))
        runner.weights.reload()
        phase = runner.phases[round_info.phase]
        cost = dp_sgd_for(runner, client, phase, self._data["train"], bytes(KEY_BYTES)).cost
        charge = Charge(cost, partial(self._charge, "train", cost))
        return self._releases.once(self._instruction, received, work, charge)

    def evaluate(
        self, runner: ModelRunner, client: str, round_info: RoundInfo, received: Tensors
    ) -> Scored:
        """Score exactly for the site's own report, and with noise for the server."""
        self._require_terms(runner, received)
        self._dry_run_scoring(runner, client, round_info)
        logits, data = self._drop_non_finite(runner.predict(client, round_info, self._data))
        exact = score(self.job, round_info, data, logits)
        if exact.test:
            metric = task_for(self.job.settings).headline.name
            self._logged[f"own_{metric}"] = exact.test[metric]
        name = instruction_name(self._instruction, received)
        noised = {}
        limit = self._budget.limit(self._state.read_ledger())
        for split, (cost,) in score_costs(runner, limit).items():
            if round_info.final or (split == "val" and self.job.settings.patience):
                with suppress(OverspentError):  # the site still gets its model
                    one_step = cost.model_copy(update={"steps": 1})
                    noised[split] = self._release_scores(name, split, one_step, logits, data)
        if round_info.final:
            write_text(self._final_instruction_file, name)
            account = self._account()
            if account and account.ended:  # it has caught up
                self.finished()
        evaluation = within_policy(exact, self._policy, self.job.settings)
        if round_info.final and self._policy.exact_scores:
            evaluation = self._with_details(evaluation, logits, data)
        return Scored(evaluation.model_copy(update={"noised": noised}), logits, data)

    def _dry_run_scoring(self, runner: ModelRunner, client: str, round_info: RoundInfo) -> None:
        """Fail now if scoring would fail on any image whose outputs are finite."""
        data = self._dry_run_data
        logits = task_for(self.job.settings).blank_outputs(1, len(self.job.classes))
        if runner.predict(client, round_info, data)["test"].shape != logits.shape:
            raise InputError("the network does not give one output for each class.")
        score(self.job, round_info, data, {"test": logits})
        self._layout.tally(predictions_of(self.job, data["test"], logits))

    def _drop_non_finite(
        self, logits: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], ClientData]:
        """Leave out the images whose outputs are not finite."""
        kept, data = {}, dict(self._data)
        for split, split_logits in logits.items():
            is_finite = np.isfinite(split_logits).all(axis=1)
            data[split] = replace(data[split], indices=data[split].indices[is_finite])
            if is_finite.any():
                kept[split] = split_logits[is_finite]
            if not is_finite.all():
                self.tell_administrator(
                    f"the outputs of {(~is_finite).sum():,} {split} images are not finite, and "
                    "contribute nothing."
                )
        return kept, data

    @property
    def _layout(self) -> Layout:
        return task_for(self.job.settings).noised_layout(len(self.job.classes))

    def _release_scores(
        self,
        instruction: str,
        split: str,
        cost: Mechanism,
        logits: dict[str, np.ndarray],
        data: ClientData,
    ) -> NoisedTables:
        """Noise one split's tables of counts, and charge for them once."""
        layout, tables = self._layout, {}
        if split in logits:
            predictions = predictions_of(self.job, data[split], logits[split])
            tables = layout.tally(replace(predictions, patients=data[split].patients()))
        noise = partial(layout.noised, tables, noised_table_names(self.job, split), cost.noise)
        charge = Charge(cost, partial(self._charge, split, cost))
        return self._releases.scores_once(f"{split}-{instruction}", noise, charge, NoisedTables)

    def evaluated(self, instruction: Instruction, shared: Tensors, private: Tensors) -> None:
        if not self._is_inherited:  # for the site's own report and export
            folder, parties = self.folder(self._name), {self._name: self._data}
            save_selections(folder / "split.safetensors", parties)
            save_split_record(folder, parties, self.job.run_id)
        super().evaluated(instruction, shared, private)

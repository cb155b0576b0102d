"""A real site's images and state. Every path here is the site's own, never the server's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

from fl_sim.client.storage import Scored, Storage, Trained, Work
from fl_sim.data.checks.duplicates import Duplicates
from fl_sim.data.checks.splits import grey_span
from fl_sim.data.partitions.partitioning import partition_site
from fl_sim.data.selections import (
    ClientData,
    count_for,
    fingerprint,
    load_selections,
    save_selections,
    select,
    sharing_features,
    training_patients,
)
from fl_sim.data.split_record import save_split_record
from fl_sim.data.subgroups import save_subgroups
from fl_sim.io.files import read_json, write_json
from fl_sim.io.tensors import Tensors, checksum, save_tensors
from fl_sim.methods.registry import methods
from fl_sim.privacy.secure_random import KEY_BYTES
from fl_sim.privacy.statement import shares_noise
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import ClientResult, Instruction, SiteInfo
from fl_sim.protocol.plan import RoundInfo, TensorSpec
from fl_sim.protocol.privacy import Mechanism, Unit
from fl_sim.protocol.wires import FlatWire, Wire
from fl_sim.settings.fields import LOCAL_DEFAULTS, validate
from fl_sim.site import outgoing_gate as gate
from fl_sim.site.admission import (
    admit,
    refuse_servers_code,
    require_counts,
    require_planned_round,
    require_weights,
    within_policy,
)
from fl_sim.site.approvals import Approvals
from fl_sim.site.charging import charge
from fl_sim.site.details import DetailsWriter, site_subgroups
from fl_sim.site.earlier_runs import earlier_private, earlier_split, split_of_runs
from fl_sim.site.history import RUN_WARNINGS, SNAPSHOT, checked_ledger
from fl_sim.site.import_guard import refuse_imports_from_kits
from fl_sim.site.policy import RefusalError
from fl_sim.site.privacy_ledger import Account
from fl_sim.site.run_description import describe_run, outline_tensors
from fl_sim.site.split import refuse_patients_as_classes
from fl_sim.site.state import SiteState
from fl_sim.site.stored_replies import Charge, Releases
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.training.fingerprints import specs_digest, weights_fingerprint
from fl_sim.training.inputs import open_for_model
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.privacy_costs import dp_sgd_for
from fl_sim.training.scoring import Logits, predictions_of
from fl_sim.utils.errors import InputError

_QUERY_NAMES = {"score": "(evaluate)", "statistics": "(statistics)", "model": "(own model)"}


def localized(job: Job, state: SiteState) -> Job:
    """Return the server's job with the site's own paths and settings in place of the server's."""
    info = state.read_info()
    refuse_imports_from_kits()
    refuse_servers_code(job.settings)
    job = job.with_files_in(Path(info["kit"]) / "weights")
    own = validate(info["settings"])
    if "task" in info["settings"] and own.task != job.settings.task:
        raise InputError(f"this site's task is {own.task}, and the run's is {job.settings.task}.")
    # Whatever the server sends, it chooses no column: any could hold the patients' names.
    update = LOCAL_DEFAULTS | {key: getattr(own, key) for key in info["settings"]}
    settings = job.settings.model_copy(update=update)
    # Nor does it choose a folder to import from.
    roots = {"method_root": info["imports"], "model_root": "", "frozen_file": ""}
    return job.model_copy(update={"settings": settings, **roots})


def split_site(job: Job, name: str, state: SiteState | None = None) -> ClientData:
    """Split the site's images as the run's settings say. Under `epsilon`, use a secret seed."""
    settings = job.settings.model_copy(update={"image_size": job.image_size})
    if state and settings.epsilon:
        settings = settings.model_copy(update={"seed": state.keyring(name).split_seed()})
    earlier = earlier_split(state, job) if state else None
    images, _ = open_for_model(settings)
    samples = images.samples_for(settings)
    samples = samples.with_earlier_splits(earlier.splits_of(images) if earlier else None)
    return select(images, partition_site(samples, name, settings))


def site_data(job: Job, state: SiteState, folder: Path) -> ClientData:
    """Return the split that the run began with. Other images would mix its train and test sets."""
    name = state.read_info()["name"]
    split_file = folder / "split.safetensors"
    fingerprint_file = folder / "split.json"
    if split_file.exists():
        data = load_selections(split_file)[name]
        if data["train"].cache.is_whole():
            return data
    data = split_site(job, name, state)
    if fingerprint_file.exists() and read_json(fingerprint_file) != fingerprint(data):
        raise InputError(f"the images of site '{name}' have changed since this run began.")
    write_json(fingerprint_file, fingerprint(data))
    save_split_record(folder, {name: data}, job.run_id, earlier_split(state, job))
    save_selections(split_file, {name: data})
    return data


def require_same_method(job: Job, folder: Path) -> None:
    """Refuse a user's method whose code has changed since this site first ran it in this run."""
    if not job.run_id:
        return
    code = methods.code(job.settings, job.method_root)
    if not code:
        return
    file = folder / "method.json"
    if not file.exists():
        write_json(file, code)
    if read_json(file) != code:
        raise InputError(
            f"the method {job.settings.method} has changed on this site since the run began. "
            "Undo the edit, or start another run."
        )


class SiteStorage(Storage):
    """A site whose policy has no `epsilon`. It makes the split that the run's settings name."""

    def __init__(self, instruction: Instruction, state: SiteState) -> None:
        if instruction.folder:
            raise InputError(
                "this SuperNode has `data` of its own, and was sent a simulation's task. "
                "In your own ServerApp, give the strategy `grid=grid`."
            )
        self._instruction, self._state, self._policy = instruction, state, state.read_policy()
        self._name = state.read_info()["name"]
        if list(instruction.versions) != [self._name]:
            raise InputError(
                f"the site '{self._name}' was given a task for {list(instruction.versions)}."
            )
        self.wire = Wire() if instruction.wire == "named" else FlatWire()
        self._keys = state.keyring(self._name)
        self._releases = Releases(self.folder(self._name), self._keys.keyed_hash)
        self._announcement = ""
        self._not_sent: list[str] = []
        self._charges: list[str] = []
        self._errors_may_leak = False
        """Whether an error from here on could tell the server something about a patient."""
        self._logged: dict[str, object] = {}
        assert self.is_limited == bool(self._policy.epsilon)

    @cached_property
    def job(self) -> Job:
        return localized(self._instruction.job, self._state)

    @cached_property
    def _data(self) -> ClientData:
        with self._errors_kept_here():
            data = site_data(self.job, self._state, self.folder(self._name))
        require_counts(data, self.job, self._policy)
        return sharing_features({self._name: data})[self._name] if self.job.settings.fold else data

    def data(self, client: str) -> ClientData:
        return self._data

    def folder(self, client: str) -> Path:
        return self._state.run(self._instruction.job.run_id)

    def admit(self) -> None:
        job, policy = self.job, self._policy
        admit(job, policy)
        self._require_budget()
        if job.settings.uses_secagg:
            self._keys.require_pinned_set(job)
        if policy.approve:
            Approvals(self._state).require(
                self._instruction.job, lambda: self._describe_run(outline_tensors(job))
            )
        # Only now may a method of the site's own be imported.
        require_weights(methods.create(job.settings, job.method_root), job, policy)
        require_same_method(job, self.folder(self._name))

    def _require_budget(self) -> None:
        if self.job.settings.epsilon:
            with self._errors_kept_here("ledger"):
                checked_ledger(self._state)

    def check(self) -> None:
        raise InputError("that task is for a simulation's workers.")

    def _unit(self) -> Unit:
        with self._errors_kept_here():
            is_grouped = "group" in open_for_model(self.job.settings)[0].columns
        return "patient" if is_grouped else "image"

    def _describe_run(self, tensors: dict[str, TensorSpec] | None) -> str:
        return describe_run(self._instruction.job, tensors, self._state, self._unit())

    def offer(self) -> SiteInfo:
        return SiteInfo(offer=self._keys.offer(self._instruction.job, self.folder(self._name)))

    def pair_secrets(self, client: str) -> dict[str, bytes]:
        return self._keys.secrets(
            self._instruction.job, self.folder(client), self._instruction.offers
        )

    def release(self, runner: ModelRunner, client: str, received: Tensors, work: Work) -> Trained:
        settings, round_info = self.job.settings, self._instruction.round_info
        assert round_info is not None
        self._require_terms(runner, received)
        if not (settings.epsilon or settings.uses_secagg):
            return work(b"")
        charge = None
        if settings.epsilon:
            phase = runner.phases[round_info.phase]
            cost = dp_sgd_for(runner, client, phase, self._data["train"], bytes(KEY_BYTES)).cost
            charge = Charge(cost, partial(self._charge, "train", cost))
        return self._releases.once(self._instruction, received, work, charge)

    def _require_terms(self, runner: ModelRunner, received: Tensors) -> None:
        if self._policy.approve:
            require_planned_round(self._instruction, runner)

    def _charge(self, split: str, cost: Mechanism, release: str) -> None:
        job = self.job
        with self._state.editing_ledger() as ledger:
            if not self.is_limited:
                unit = "patient" if training_patients(self._data) else "image"
                account = ledger.runs.get(job.run_id, Account(unit=unit))
                # The settings made the split, and no limit has set anything aside.
                update = {"split": "", "terms": "", "shares_noise": shares_noise(job, self._name)}
                ledger.runs[job.run_id] = account.model_copy(update=update | {"reserved": {}})
            charge(ledger, job, split, cost, release, self.is_limited)
        if release not in self._charges:
            self._charges.append(release)

    def evaluate(
        self, runner: ModelRunner, client: str, round_info: RoundInfo, received: Tensors
    ) -> Scored:
        self._require_terms(runner, received)
        scored = super().evaluate(runner, client, round_info, received)
        evaluation = within_policy(scored.evaluation, self._policy, self.job.settings)
        if round_info.final:
            evaluation = self._with_details(evaluation, scored.logits, scored.data)
        return Scored(evaluation, scored.logits, scored.data)

    def _with_details(self, evaluation: Evaluation, logits: Logits, data: ClientData) -> Evaluation:
        """Add the results for the `positive` classes, by patient and by subgroup."""
        job, images = self.job, data["test"].cache
        if not task_for(job.settings).table_shapes(len(job.classes)):
            return evaluation
        options = score_options(job)
        with self._errors_kept_here():
            subgroups = site_subgroups(images, job.settings, self._policy)
        save_subgroups(self.folder(self._name), subgroups)  # for the site's own report
        details = {}
        for split, split_logits in logits.items():
            writer = DetailsWriter(
                predictions_of(job, data[split], split_logits), options, self._policy
            )
            if split == "test":
                details[split] = writer.write(subgroups, "group" in images.columns)
            elif options.positive and options.positive.merged_task and self._policy.min_count == 1:
                details[split] = writer.write({}, False)  # a threshold is chosen on these
        return evaluation.model_copy(update={"details": details})

    def finished(self) -> None:
        self._releases.forget()
        if self._instruction.kind == "finish" and self.folder(self._name).is_dir():
            write_json(self.folder(self._name) / RUN_WARNINGS, self._instruction.warnings)

    def tell_administrator(self, text: str) -> None:
        self._not_sent.append(text)

    def site_info(self, runner: ModelRunner | None) -> SiteInfo:
        with self._errors_kept_here():
            if runner is None:
                images, image_size = open_for_model(self.job.settings)
                refuse_patients_as_classes(images, self.job.settings)
                return SiteInfo(
                    classes=tuple(images.classes),
                    image_size=image_size,
                    examples=images.example_kind,
                    volumes=None if self.job.settings.epsilon else images.volume_form,
                )
            data = split_site(self.job, self._name, self._state)
            site_subgroups(data["train"].cache, self.job.settings, self._policy)
        require_counts(data, self.job, self._policy)
        images_hash = fingerprint(data)
        info = self._model_info(runner)
        update: dict[str, object] = {
            "classes": tuple(data["train"].cache.classes),
            "split_sizes": count_for(data, self.job.settings),
            "allows": tuple(filter(self._policy.allows, ("evaluate", "share_model"))),
            "lacks_earlier_run": self._lacks_earlier_run(runner),
        }
        if self.job.settings.epsilon:
            update["grey_span"] = SiteInfo().grey_span
            update["leaked"] = 0
            update["images"] = self._keys.keyed_hash(images_hash)
        else:
            update["grey_span"] = grey_span(data)
            update["leaked"] = self._count_leaked(data)
            update["images"] = images_hash
        return info.model_copy(update=update)

    def _lacks_earlier_run(self, runner: ModelRunner) -> bool:
        _, lacks_split = split_of_runs(self._state, [one.run for one in self.job.ancestors])
        return lacks_split or self.earlier_private(runner) is None

    def earlier_private(self, runner: ModelRunner) -> Tensors | None:
        return earlier_private(self._state, runner)

    def _count_leaked(self, data: ClientData) -> int:
        """Count the test images that have a copy in another split, rounded up to `min-count`."""
        duplicates = Duplicates({self._name: data})
        count = len(duplicates.leaked)
        if count:
            self.tell_administrator("\n".join(["these are copies:", *duplicates.lines()[:100]]))
        return max(count, self._policy.min_count) if count else 0

    def _model_info(self, runner: ModelRunner) -> SiteInfo:
        """Hash the model that the site has built, and announce the run to the administrator."""
        self._announcement = self._describe_run(runner.weights.specs)
        return SiteInfo(
            layout=specs_digest(runner.weights.specs),
            weights=weights_fingerprint(runner.method, self.job),
            code=methods.code(self.job.settings, self.job.method_root),
        )

    @contextmanager
    def _errors_kept_here(self, what: str = "data") -> Iterator[None]:
        """Keep an InputError's text on the site, since it can name patients' files and ids."""
        try:
            yield
        except RefusalError:
            raise
        except InputError as error:
            self.tell_administrator(str(error))
            raise InputError(
                f"its {what} has a problem, which `fl-sim site` shows there."
            ) from error

    def evaluated(self, instruction: Instruction, shared: Tensors, private: Tensors) -> None:
        assert instruction.round_info is not None
        note = {
            "job": instruction.job.model_dump(mode="json"),
            "turn": instruction.round_info.model_dump(mode="json"),
            "weights": weights_fingerprint(
                methods.create(self.job.settings, self.job.method_root), self.job
            ),
            "stored_size": self._data["train"].cache.size,
        }
        save_tensors(self.folder(self._name) / SNAPSHOT, {**shared, **private}, note)

    def sending(
        self, report: ClientResult, tensors: Tensors, error: Exception | None = None
    ) -> tuple[ClientResult, Tensors]:
        if error:
            kit = Path(self._state.read_info()["kit"])
            text = gate.error_text(error, kit, fixed=self._errors_may_leak)
            if text != str(error):
                self.tell_administrator(report.error)
            report = report.model_copy(update={"error": text})
        report, tensors = gate.outgoing(report, tensors, self._policy, self._charges)
        self._log_sent(report, tensors)
        return report, tensors

    def _log_sent(self, report: ClientResult, tensors: Tensors) -> None:
        instruction = self._instruction
        logged = dict(self._logged)
        if self._announcement:
            logged["announcement"] = self._announcement
        if self.is_limited:
            logged["is_limited"] = True
        if self._charges:
            logged["charged"] = self._charges
        self._state.log_sent(
            instruction.kind,
            instruction.job.run_id,
            round=instruction.round_info.round if instruction.round_info else None,
            method=_QUERY_NAMES.get(instruction.kind, instruction.job.settings.method),
            task=instruction.job.settings.task,
            not_sent="\n".join(self._not_sent),
            report=report.model_dump(mode="json", exclude_defaults=True),
            tensors={
                name: {"shape": tensor.shape, "crc32": checksum({name: tensor})}
                for name, tensor in tensors.items()
            },
            **logged,
        )

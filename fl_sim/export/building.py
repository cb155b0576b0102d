"""The steps that every export shares: rebuild the model, personalize it, and add its card."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fl_sim import __version__, compat
from fl_sim.data.decoding.volume import SOFT_TISSUE_WINDOW
from fl_sim.data.selections import ClientData
from fl_sim.export.recalibration import recalibrate
from fl_sim.export.results import ExportRequest, ModelResults
from fl_sim.export.standalone import ExportedModel
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import create_runner, methods
from fl_sim.models.devices import choose_device, preserve_torch_state
from fl_sim.models.export_format import Description, Origin
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import RoundInfo
from fl_sim.settings.fields import keys_where
from fl_sim.tasks.registry import score_options
from fl_sim.training.fingerprints import describe_weights, weights_fingerprint
from fl_sim.training.method import Method
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.code_hashes import may_be_same_code
from fl_sim.utils.errors import InputError
from fl_sim.utils.terminal import warn

_EXPORTED_KEYS = set(keys_where(lambda tags: tags.exported))


@contextmanager
def runner_for(job: Job, weights_hash: str) -> Iterator[ModelRunner]:
    """Yield a runner for a past run, unless its pretrained weights or its method have changed.

    It uses the run's number of threads, so that fine-tuning repeats to the bit.
    """
    if weights_fingerprint(methods.create(job.settings, job.method_root), job) != weights_hash:
        raise InputError(
            f"{describe_weights(job.settings)} have changed since the run. Restore them."
        )
    if not may_be_same_code(job.method_code, methods.code(job.settings, job.method_root)):
        raise InputError(
            f"the method {job.settings.method} has changed since the run. Undo the edit."
        )
    with preserve_torch_state():
        torch.set_num_threads(job.settings.threads)
        yield create_runner(job, choose_device("cpu" if job.settings.device == "cpu" else "auto"))


def personalized_model(
    runner: ModelRunner,
    client: str,
    round_info: RoundInfo,
    tensors: Tensors,
    data: ClientData,
    stored_size: tuple[int, int],
) -> ExportedModel:
    """Load the tensors, personalize them as evaluation does, and return a standalone model."""
    runner.weights.load(tensors, tensors)
    runner.personalize(client, round_info, data)
    job = runner.job
    settings = job.portable().settings
    phase = runner.phases[round_info.phase]
    # An export needs no `head-init`, and so lacks the phases that it adds.
    phase_name = list(runner.phases)[-1] if phase.solves else round_info.phase
    newer_keys = compat.NEWER_EXPORT_SETTINGS
    stored_settings = settings.model_dump(mode="json", include=_EXPORTED_KEYS - newer_keys)
    stored_settings |= settings.model_dump(mode="json", include=newer_keys, exclude_defaults=True)
    if job.volumes and (job.volumes.windowed, job.volumes.channels) == ((True,), 1):
        # A later volume is then windowed too, even if it has no air to be known by.
        stored_settings["window"] = list(settings.window or SOFT_TISSUE_WINDOW)
    description = Description(
        date=datetime.date.today().isoformat(),
        release=__version__,
        model_code=job.model_code,
        method_code=methods.code(job.settings, job.method_root),
        classes=job.classes,
        stored_size=stored_size,
        preprocessing=runner.preprocessor.preprocessing,
        settings=stored_settings,
        dicom_decoding=settings.dicom_decoding or "linear",
        examples=job.examples,
        volumes=job.volumes,
        client=client,
        clients=job.clients if phase.route or _may_be_built_by_client(runner) else (),
        phase=phase_name,
        declared_classes=bool(settings.classes),
        ancestors=job.ancestors,
    )
    weights = runner.weights.read(runner.weights.specs) | runner.method.merged_tensors(runner.model)
    return ExportedModel(description, weights, job.method_root)


def _may_be_built_by_client(runner: ModelRunner) -> bool:
    """Say whether a user's method sees the clients' names, which loading must then give it."""
    is_users = ":" in runner.job.settings.method
    return is_users and type(runner.method).build_for_run is not Method.build_for_run


def add_card(
    model: ExportedModel,
    origin: Origin,
    results: ModelResults,
    job: Job,
    request: ExportRequest,
    privacy_unit: str = "",
) -> None:
    """Fit what is requested, and give a model its origin, its scores and its warnings.

    `privacy_unit` is empty if the model was also trained without noise.
    """
    if request.recalibrate:
        results = recalibrate(model, results)
    point = results.choose_threshold(job, request.sensitivity) if request.sensitivity else None
    facts = results.facts(job, point, privacy_unit)
    warnings = tuple(dict.fromkeys([*origin.warnings, *results.warnings(job, point)]))
    warn(warnings)
    update = dict(origin) | {"facts": facts, "operating_point": point, "warnings": warnings}
    positive = score_options(job).positive
    update |= {"positive": positive.names if positive else ()}
    model.description = model.description.model_copy(update=update)

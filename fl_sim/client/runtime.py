"""Carries out a task. It alone loads, saves and uploads, so a method cannot leak a tensor."""

import logging
import math
import socket
from functools import partial

import torch
from flwr.app import ArrayRecord, RecordDict

from fl_sim.client.sending import UploadTransform, upload_transform
from fl_sim.client.state_store import StateStore
from fl_sim.client.storage import Storage, Trained
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import create_runner
from fl_sim.models.devices import choose_device, device_name, is_out_of_memory, peak_memory
from fl_sim.protocol.checks import NotFiniteError, check_finite, check_shapes
from fl_sim.protocol.messages import ClientResult, Instruction, SiteInfo, reply_content
from fl_sim.protocol.plan import Job, RoundInfo
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.scoring import save_predictions
from fl_sim.utils.errors import InputError, MachineError, UndecidedError, describe_exception

log = logging.getLogger("fl_sim")

_warm: list[ModelRunner] = []


def cached_runner(job: Job) -> ModelRunner:
    """Building a model costs more than a small client's round, so each process keeps its last."""
    torch.set_num_threads(job.settings.threads)
    if not _warm or _warm[0].job != job:
        drop_cached_runner()
        _warm.append(create_runner(job, choose_device(job.settings.device)))
    return _warm[0]


def drop_cached_runner() -> None:
    _warm.clear()


def perform(instruction: Instruction, arrays: ArrayRecord | None, storage: Storage) -> RecordDict:
    reports: list[ClientResult] = []
    uploads: dict[str, ArrayRecord] = {}
    shared: Tensors | None = None
    for client in instruction.versions:
        try:
            if not storage.claim(instruction, client):
                continue
            if shared is None:
                shared = {} if arrays is None else storage.wire.unpack(arrays)
            report, tensors = storage.sending(*_serve(instruction, client, shared, storage))
            if instruction.kind == "train":
                uploads[client] = storage.wire.pack(tensors)
        except Exception as error:  # one client's failure must not cost the others their round
            log.debug("client %s failed", client, exc_info=True)
            report = _failure(client, error)
            if not report.machine_fault:
                drop_cached_runner()  # the method may have left the model in any state
            report, _ = storage.sending(report, {}, error)
        reports.append(report)
    for runner in _warm:
        runner.weights.release_tensors()
    return reply_content(instruction, reports, uploads)


def _failure(client: str, error: Exception) -> ClientResult:
    if is_out_of_memory(error):
        advice = (
            "Lower `workers`, or else `batch-size` or `image-size`; `precision` bf16 also helps."
        )
        return ClientResult(
            client=client, error=f"client {client} ran out of memory. {advice}", machine_fault=True
        )
    ours = isinstance(error, MachineError | InputError | NotFiniteError)
    text = str(error) if ours else describe_exception(error)
    return ClientResult(
        client=client,
        error=text[:2000],
        machine_fault=isinstance(error, MachineError),
        diverged=isinstance(error, FloatingPointError),
        undecided=isinstance(error, UndecidedError),
    )


def _serve(
    instruction: Instruction, client: str, shared: Tensors, storage: Storage
) -> tuple[ClientResult, Tensors]:
    store = StateStore(storage.folder(client), instruction.job.run_id)
    versions = instruction.versions[client], *instruction.kept.get(client, ())
    if instruction.kind in ("finish", "cancel"):
        if instruction.kind == "finish":
            store.keep_only(*versions)
        storage.finished()
        return ClientResult(client=client), {}
    storage.admit()
    if instruction.kind == "offer":
        return ClientResult(client=client, site_info=storage.offer()), {}
    if instruction.kind == "reserve":
        storage.reserve(cached_runner(storage.job))
        return ClientResult(client=client, site_info=SiteInfo()), {}
    if instruction.kind in ("describe", "join"):
        site_info = storage.site_info(
            cached_runner(storage.job) if instruction.kind == "join" else None
        )
        return ClientResult(client=client, site_info=site_info), {}
    if instruction.kind == "check":
        storage.check()
        device = cached_runner(storage.job).device
        place = f"{device_name(device)} of {socket.gethostname()}"
        return ClientResult(client=client, device=device.type, place=place), {}
    assert instruction.round_info is not None
    runner = cached_runner(storage.job)
    private = store.load(instruction.versions[client] if runner.weights.names("private") else 0)
    runner.weights.load(shared, private)
    if instruction.kind == "train":
        store.keep_only(*versions)
        phase = runner.phases[instruction.round_info.phase]
        transform = upload_transform(instruction, client, phase, storage, shared)
        work = partial(_train, runner, client, instruction.round_info, storage, transform)
        trained = storage.release(runner, client, shared, work)
        if trained.private and runner.job.stores_state(phase.trains):
            store.save(instruction.round_info.round, trained.private)
        return trained.report, trained.upload
    report = _evaluate(runner, client, instruction.round_info, storage, shared)
    storage.evaluated(instruction, shared, private)
    return report, {}


def _train(
    runner: ModelRunner,
    client: str,
    round_info: RoundInfo,
    storage: Storage,
    transform: UploadTransform,
    secret: bytes,
) -> Trained:
    trainer, non_finite = runner.train(client, round_info, storage.data(client), secret)
    loss = trainer.mean_loss
    if non_finite:
        storage.tell_administrator(
            f"in training, {non_finite:,} outputs were not finite, and contributed nothing."
        )
    if loss is not None and not math.isfinite(loss):
        raise FloatingPointError("its loss is NaN or infinite; a lower `lr` may help")
    private = runner.weights.read(runner.weights.names("private"))
    upload = runner.weights.read(runner.weights.sent_by(client, runner.phases[round_info.phase]))
    check_shapes(private, private, runner.weights.specs, any_type=True)
    check_shapes(
        upload, upload, runner.weights.specs
    )  # a reshaped tensor would spoil the next client
    if not storage.is_limited:
        check_finite(private)
    # Under DP-SGD, peak memory would tell of the batches that were drawn.
    memory = 0 if runner.job.settings.epsilon else peak_memory(runner.device)
    report = ClientResult(
        client=client, loss=loss, peak_memory=memory, repeatable=runner.repeatable
    )
    return Trained(report, transform(upload), private)


def _evaluate(
    runner: ModelRunner, client: str, round_info: RoundInfo, storage: Storage, received: Tensors
) -> ClientResult:
    evaluation, logits, data = storage.evaluate(runner, client, round_info, received)
    if round_info.final and logits:
        save_predictions(storage.folder(client), runner.job, data, logits)
    return ClientResult(client=client, evaluation=evaluation, repeatable=runner.repeatable)

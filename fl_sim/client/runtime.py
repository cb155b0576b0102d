"""Carrying out the server's instructions on a client.

Only this module loads, saves and uploads tensors, so a method cannot leak one.
"""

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
from fl_sim.models.devices import (
    choose_device,
    device_name,
    has_lost_cuda_context,
    is_out_of_memory,
    peak_memory,
)
from fl_sim.protocol.checks import NotFiniteError, check_finite, check_shapes
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import ClientResult, Instruction, SiteInfo, reply_content
from fl_sim.protocol.plan import RoundInfo
from fl_sim.protocol.queries import QUERY_KINDS
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.scoring import save_predictions
from fl_sim.utils.errors import InputError, MachineError, UndecidedError, describe_exception

log = logging.getLogger("fl_sim")

_cached_runners: list[ModelRunner] = []  # it holds at most one


def cached_runner(job: Job) -> ModelRunner:
    """Return the job's model runner. Building one costs more than a small client's round."""
    torch.set_num_threads(job.settings.threads)
    if not _cached_runners or _cached_runners[0].job != job:
        drop_cached_runner()
        _cached_runners.append(create_runner(job, choose_device(job.settings.device)))
    return _cached_runners[0]


def drop_cached_runner() -> None:
    _cached_runners.clear()


def run_instruction(
    instruction: Instruction, arrays: ArrayRecord | None, storage: Storage
) -> RecordDict:
    """Carry out an instruction for each of its clients, and return the content of the reply."""
    results: list[ClientResult] = []
    uploads: dict[str, ArrayRecord] = {}
    shared: Tensors | None = None
    for client in instruction.versions:
        try:
            if not storage.claim(instruction, client):
                continue
            if shared is None:
                shared = {} if arrays is None else storage.wire.unpack(arrays)
            result, tensors = _serve(instruction, client, shared, storage)
            result, tensors = storage.sending(result, tensors)
            if instruction.kind in ("train", "model"):
                uploads[client] = storage.wire.pack(tensors)
        except Exception as error:  # one client's failure must not cost the others their round
            log.debug("client %s failed", client, exc_info=True)
            if has_lost_cuda_context():
                drop_cached_runner()
                storage.device_lost(error)
            result = _failure(client, error)
            if not result.machine_fault:
                drop_cached_runner()  # the method may have left the model in any state
            result, _ = storage.sending(result, {}, error)
        results.append(result)
    for runner in _cached_runners:
        runner.weights.release_tensors()
    return reply_content(instruction, results, uploads)


def _failure(client: str, error: Exception) -> ClientResult:
    if is_out_of_memory(error):
        advice = (
            "Lower `workers`, or else `batch-size` or `image-size`; `precision` bf16 also helps."
        )
        return ClientResult(
            client=client, error=f"client {client} ran out of memory. {advice}", machine_fault=True
        )
    has_own_message = isinstance(error, MachineError | InputError | NotFiniteError)
    text = str(error) if has_own_message else describe_exception(error)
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
    """Carry out an instruction for one client, and return its result and its upload."""
    store = StateStore(storage.folder(client), instruction.job.run_id)
    version = instruction.versions[client]
    kept_versions = (version, *instruction.kept.get(client, ()))
    if instruction.kind in ("finish", "cancel"):
        if instruction.kind == "finish":
            store.keep_only(*kept_versions)
        storage.finished()
        return ClientResult(client=client), {}

    storage.admit()
    if instruction.kind in QUERY_KINDS:
        return ClientResult(client=client, site_info=storage.answer(shared)), storage.own_model()
    if instruction.kind not in ("train", "evaluate"):
        return _answer_query(instruction.kind, client, storage), {}

    round_info = instruction.round_info
    assert round_info is not None
    runner = cached_runner(storage.job)
    private = store.load(version) if runner.weights.names("private") else {}
    if not (version or private):
        private = storage.earlier_private(runner) or {}
    runner.weights.load(shared, private)
    if instruction.kind == "evaluate":
        result = _evaluate(runner, client, round_info, storage, shared)
        storage.evaluated(instruction, shared, private)
        return result, {}

    store.keep_only(*kept_versions)
    phase = runner.phases[round_info.phase]
    transform = upload_transform(instruction, client, phase, storage, shared)
    share = instruction.work.get(client, 1)
    work = partial(_train, runner, client, round_info, storage, transform, share)
    trained = storage.release(runner, client, shared, work)
    if trained.private and runner.job.stores_state(phase.trains):
        store.save(round_info.round, trained.private)
    return trained.report, trained.upload


def _answer_query(kind: str, client: str, storage: Storage) -> ClientResult:
    """Answer one of the queries that come before round one."""
    if kind == "check":
        storage.check()
        device = cached_runner(storage.job).device
        place = f"{device_name(device)} of {socket.gethostname()}"
        return ClientResult(client=client, device=device.type, place=place)
    if kind == "offer":
        return ClientResult(client=client, site_info=storage.offer())
    if kind == "reserve":
        storage.reserve(cached_runner(storage.job))
        return ClientResult(client=client, site_info=SiteInfo())
    runner = cached_runner(storage.job) if kind == "join" else None
    return ClientResult(client=client, site_info=storage.site_info(runner))


def _train(
    runner: ModelRunner,
    client: str,
    round_info: RoundInfo,
    storage: Storage,
    transform: UploadTransform,
    share: float,
    secret: bytes,
) -> Trained:
    """Train for one round, and check the tensors before any is stored or sent."""
    data = storage.data(client)
    trainer, non_finite, logged = runner.train(client, round_info, data, secret, share)
    loss = trainer.mean_loss
    if non_finite:
        storage.tell_administrator(
            f"in training, {non_finite:,} outputs were not finite, and contributed nothing."
        )
    if loss is not None and not math.isfinite(loss):
        raise FloatingPointError("its loss is NaN or infinite; a lower `lr` may help")

    weights = runner.weights
    private = weights.read(weights.names("private"))
    upload = weights.read(weights.sent_by(client, runner.phases[round_info.phase]))
    # A tensor that the method has reshaped would spoil the next client on this worker.
    check_shapes(private, private, weights.specs, any_type=True)
    check_shapes(upload, upload, weights.specs)
    if not storage.is_limited:
        check_finite(private)

    # Under DP-SGD, peak memory would tell of the batches that were drawn.
    memory = 0 if runner.job.settings.epsilon else peak_memory(runner.device)
    result = ClientResult(
        client=client, loss=loss, logged=logged, peak_memory=memory, repeatable=runner.repeatable
    )
    return Trained(result, transform(upload), private)


def _evaluate(
    runner: ModelRunner, client: str, round_info: RoundInfo, storage: Storage, received: Tensors
) -> ClientResult:
    evaluation, logits, data = storage.evaluate(runner, client, round_info, received)
    if round_info.final and logits:
        save_predictions(storage.folder(client), runner.job, data, logits)
    return ClientResult(client=client, evaluation=evaluation, repeatable=runner.repeatable)

"""Carries out a task. It alone loads, saves and uploads, so a method cannot leak a tensor."""

import logging
import math
import socket
from functools import partial

import torch
from flwr.app import ArrayRecord, RecordDict

from fl_sim.client.state_store import StateStore
from fl_sim.client.storage import Storage, Trained
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import workbench
from fl_sim.models.devices import choose_device, device_name, is_out_of_memory, peak_memory
from fl_sim.privacy.secure_aggregation import masked, occasion
from fl_sim.protocol.checks import NotFiniteError, check_finite, check_shapes
from fl_sim.protocol.messages import Report, Survey, Task, reply_content
from fl_sim.protocol.plan import Job, Turn
from fl_sim.training.predictions import save_predictions
from fl_sim.training.workbench import Workbench
from fl_sim.utils.errors import InputError, MachineError, UndecidedError, describe_exception

log = logging.getLogger("fl_sim")

_warm: list[Workbench] = []


def warm_bench(job: Job) -> Workbench:
    """Building a model costs more than a small client's round, so each process keeps its last."""
    torch.set_num_threads(job.settings.threads)
    if not _warm or _warm[0].job != job:
        cool_down()
        _warm.append(workbench(job, choose_device(job.settings.device)))
    return _warm[0]


def cool_down() -> None:
    _warm.clear()


def perform(task: Task, arrays: ArrayRecord | None, storage: Storage) -> RecordDict:
    reports: list[Report] = []
    uploads: dict[str, ArrayRecord] = {}
    shared: Tensors | None = None
    for client in task.versions:
        try:
            if not storage.claim(task, client):
                continue
            if shared is None:
                shared = {} if arrays is None else storage.wire.unpack(arrays)
            report, tensors = storage.sending(*_serve(task, client, shared, storage))
            if task.kind == "train":
                uploads[client] = storage.wire.pack(tensors)
        except Exception as error:  # one client's failure must not cost the others their round
            log.debug("client %s failed", client, exc_info=True)
            report = _failure(client, error)
            if not report.machine_fault:
                cool_down()  # the method may have left the model in any state
            report, _ = storage.sending(report, {}, error)
        reports.append(report)
    for bench in _warm:
        bench.let_go()
    return reply_content(task, reports, uploads)


def _failure(client: str, error: Exception) -> Report:
    if is_out_of_memory(error):
        advice = (
            "Lower `workers`, or else `batch-size` or `image-size`; `precision` bf16 also helps."
        )
        return Report(
            client=client, error=f"client {client} ran out of memory. {advice}", machine_fault=True
        )
    ours = isinstance(error, MachineError | InputError | NotFiniteError)
    text = str(error) if ours else describe_exception(error)
    return Report(
        client=client,
        error=text[:2000],
        machine_fault=isinstance(error, MachineError),
        diverged=isinstance(error, FloatingPointError),
        undecided=isinstance(error, UndecidedError),
    )


def _serve(task: Task, client: str, shared: Tensors, storage: Storage) -> tuple[Report, Tensors]:
    store = StateStore(storage.folder(client), task.job.run_id)
    versions = task.versions[client], *task.kept.get(client, ())
    if task.kind in ("finish", "cancel"):
        if task.kind == "finish":
            store.keep_only(*versions)
        storage.finished()
        return Report(client=client), {}
    storage.admit()
    if task.kind == "offer":
        return Report(client=client, survey=storage.offer()), {}
    if task.kind == "reserve":
        storage.reserve(warm_bench(storage.job))
        return Report(client=client, survey=Survey()), {}
    if task.kind in ("describe", "join"):
        survey = storage.survey(warm_bench(storage.job) if task.kind == "join" else None)
        return Report(client=client, survey=survey), {}
    if task.kind == "check":
        storage.check()
        device = warm_bench(storage.job).device
        place = f"{device_name(device)} of {socket.gethostname()}"
        return Report(client=client, device=device.type, place=place), {}
    assert task.turn is not None
    bench = warm_bench(storage.job)
    private = store.load(task.versions[client] if bench.names("private") else 0)
    bench.load(shared, private)
    if task.kind == "train":
        store.keep_only(*versions)
        secrets = storage.pair_secrets(client) if bench.job.settings.is_masked else None
        work = partial(_train, bench, client, task, storage, shared, secrets)
        trained = storage.release(bench, client, shared, work)
        if trained.private and bench.job.stores_state(bench.phases[task.turn.phase].solves):
            store.save(task.turn.round, trained.private)
        return trained.report, trained.upload
    report = _evaluate(bench, client, task.turn, storage, shared)
    storage.evaluated(task, shared, private)
    return report, {}


def _train(
    bench: Workbench,
    client: str,
    task: Task,
    storage: Storage,
    received: Tensors,
    pair_secrets: dict[str, bytes] | None,
    secret: bytes,
) -> Trained:
    turn = task.turn
    assert turn is not None
    settings, data, phase = bench.job.settings, storage.data(client), bench.phases[turn.phase]
    trainer = bench.train(client, turn, data, secret)
    if trainer._noising and trainer._noising.non_finite:
        storage.tell_administrator(
            f"in training, {trainer._noising.non_finite:,} outputs were not finite, and "
            "contributed nothing."
        )
    loss = trainer._mean_loss()
    if loss is not None and not math.isfinite(loss):
        raise FloatingPointError("its loss is NaN or infinite; a lower `lr` may help")
    private = bench.read(bench.names("private"))
    upload = bench.read(bench.sent_by(client, phase))
    may_fail = not storage.is_limited
    check_shapes(private, private, bench.specs, any_type=True)
    check_shapes(upload, upload, bench.specs)  # a reshaped tensor would spoil the next client
    if may_fail:
        check_finite(private)
    if pair_secrets is not None:
        if may_fail:
            check_finite(upload)  # the server no longer can
        images = data["train"].stated.n_train if data["train"].stated else len(data["train"])
        weight = 1 if phase.solves else images
        on = occasion(task.job, turn, received)
        upload = masked(upload, received, weight, client, pair_secrets, on, may_fail)
    memory = 0 if settings.epsilon else peak_memory(bench.device)  # it follows the batches drawn
    report = Report(client=client, loss=loss, peak_memory=memory, repeatable=bench.repeatable)
    return Trained(report, upload, private)


def _evaluate(
    bench: Workbench, client: str, turn: Turn, storage: Storage, received: Tensors
) -> Report:
    evaluation, logits, data = storage.evaluate(bench, client, turn, received)
    if turn.final and logits:
        save_predictions(storage.folder(client), bench, data, logits)
    return Report(client=client, evaluation=evaluation, repeatable=bench.repeatable)

"""How many clients this machine, or a cluster, can train at once."""

import gc
import math
from dataclasses import replace

import torch

from fl_sim.data.selections import ClientData
from fl_sim.engines.cluster import ClusterNode
from fl_sim.engines.ray import Resources, cluster_address
from fl_sim.methods.registry import create_runner
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import Plan, RoundInfo
from fl_sim.settings.fields import Settings
from fl_sim.utils.cores import usable_cores
from fl_sim.utils.errors import InputError
from fl_sim.utils.resource_limits import usable_memory
from fl_sim.utils.seeds import digest

_CUDA_CONTEXT_BYTES = 2**30
_MAX_WORKERS_PER_GPU = 8
_LIBRARY_BYTES = 3 * 2**28
_SERVER_BYTES = 2**31  # the launcher, Flower and Ray
_PER_SAMPLE_GRADIENT_BYTES = 2**30
_HELD_COPIES = 2  # the model and its initial values
_TRAINING_COPIES = 4  # gradients, Adam's two moments, and the upload
_SIZING_KEYS = {
    *("model", "model_args", "method", "method_args", "head_init", "optimizer", "momentum"),
    *("batch_size", "precision", "class_weights", "augment", "workers", "threads"),
}


def choose_resources(plan: Plan, data: dict[str, ClientData]) -> Resources:
    """Choose as many workers as this machine's cores, memory and GPUs allow."""
    settings = plan.settings
    gpus = torch.cuda.device_count() if plan.device == "cuda" else 0
    if settings.workers:
        return Resources(settings.workers, settings.threads, gpus)
    limits = [
        usable_cores() // settings.threads,
        (usable_memory() - _SERVER_BYTES) // worker_bytes(plan),
    ]
    if gpus:
        largest = max(plan.split_sizes, key=lambda name: plan.split_sizes[name].n_train)
        free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in range(gpus))
        peak = _measure_peak_bytes(plan.job, largest, data[largest])
        limits.append(gpus * workers_per_gpu(free, peak))
    elif plan.device == "mps":
        limits.append(1)
    room = max(1, min(limits))
    return Resources(min(room, len(plan.split_sizes)), settings.threads, gpus, room=room)


def cluster_device(settings: Settings, nodes: list[ClusterNode]) -> str:
    has_gpus = any(node.gpus for node in nodes)
    if settings.device == "mps" or (settings.device == "cuda" and not has_gpus):
        raise InputError(
            f"device = {settings.device}, but no node of the Ray cluster declares such a device. "
            "Start one with `ray start --num-gpus`, or use auto or cpu."
        )
    return "cuda" if has_gpus and settings.device != "cpu" else "cpu"


def cluster_resources(plan: Plan, nodes: list[ClusterNode]) -> Resources:
    """Choose a cluster's workers. A GPU gets one by default, as Ray does not report its memory."""
    settings = plan.settings
    on_gpus = plan.device == "cuda"
    nodes = [node for node in nodes if node.cpus >= settings.threads and (node.gpus or not on_gpus)]
    if not nodes:
        and_gpu = " and a GPU" if on_gpus else ""
        raise InputError(
            f"no node of the Ray cluster has {settings.threads} CPUs{and_gpu}, "
            "which a worker needs. Lower `threads`, or start the nodes with more."
        )
    gpus = sum(node.gpus for node in nodes) if on_gpus else 0
    if settings.workers:
        return Resources(settings.workers, settings.threads, gpus, cluster_address(settings))
    cpus_each = settings.threads
    if not on_gpus:  # ask for so many CPUs that no node gets more workers than its memory holds
        memory_each = worker_bytes(plan)
        for node in nodes:
            fitting = max(1, int(node.memory // memory_each))
            cpus_each = max(cpus_each, math.ceil(node.cpus / fitting))
    room = sum(min(node.cpus // cpus_each, node.gpus if on_gpus else node.cpus) for node in nodes)
    workers = min(room, len(plan.split_sizes))
    return Resources(workers, settings.threads, gpus, cluster_address(settings), cpus_each)


def worker_bytes(plan: Plan) -> int:
    """Estimate a worker's main memory: the libraries, the model, and on a CPU its training."""
    sizes = [(4 * math.prod(spec.shape), spec.role) for spec in plan.tensors.values()]
    held = _HELD_COPIES * sum(size for size, _ in sizes)
    trained = _TRAINING_COPIES * sum(size for size, role in sizes if role != "frozen")
    batch = min(plan.settings.batch_size, max(map(plan.training_images, plan.split_sizes)))
    if plan.device == "cuda":
        return _CUDA_CONTEXT_BYTES + _LIBRARY_BYTES + held
    if plan.settings.epsilon:
        trained += min(batch * trained, _PER_SAMPLE_GRADIENT_BYTES)
        batch *= 2  # a Poisson-sampled batch can be larger
    return _LIBRARY_BYTES + held + trained + batch * plan.activation_bytes


def workers_per_gpu(free_bytes: int, peak_bytes: int) -> int:
    """Count the workers that fit on a GPU, with a fifth to spare for fragmentation."""
    fitting = int(free_bytes / (1.2 * peak_bytes + _CUDA_CONTEXT_BYTES))
    return max(1, min(_MAX_WORKERS_PER_GPU, fitting))


def gpu_workload(plan: Plan) -> str:
    """Hash all that decides how many of a run's workers fit on a GPU."""
    return digest(
        plan.settings.model_dump(mode="json", include=_SIZING_KEYS),
        {name: spec.model_dump() for name, spec in plan.tensors.items()},
        [plan.job.image_size, len(plan.split_sizes), bool(plan.settings.epsilon)],
        max(sizes.n_train for sizes in plan.split_sizes.values()),
    )


def _measure_peak_bytes(job: Job, client: str, data: ClientData) -> int:
    """Measure the most GPU memory that a worker takes for one client."""
    torch.cuda.reset_peak_memory_stats()
    try:
        rehearse(job, client, data, torch.device("cuda"))
        return torch.cuda.max_memory_reserved()
    except torch.OutOfMemoryError as error:
        free, total = torch.cuda.mem_get_info()
        others = total - free - torch.cuda.memory_reserved()
        raise InputError(
            f"one client does not fit on the GPU, which has {total / 1e9:.1f} GB, with "
            f"{others / 1e9:.1f} GB in use by CUDA and other programs. Lower `batch-size`, or set "
            "`precision` to bf16."
        ) from error
    finally:
        gc.collect()  # the model's hooks refer back to it
        torch.cuda.empty_cache()


def rehearse(job: Job, client: str, data: ClientData, device: torch.device) -> None:
    """Do a little of everything that a worker does in each phase, at the run's batch sizes.

    Training takes three batches: an ordinary step, a replayed one and a short one.
    """
    three_batches = {
        split: replace(selection, indices=selection.indices[: 3 * job.settings.batch_size - 1])
        for split, selection in data.items()
    }
    settings = job.settings.model_copy(update={"local_epochs": 1, "compile": False})
    job = job.model_copy(update={"settings": settings, "noise": {client: 1}})
    runner = create_runner(job, device)
    last_round = 0
    for phase in runner.phases.values():
        last_round += phase.rounds
        round_info = RoundInfo(round=last_round, phase=phase.name)
        if phase.trains and not phase.on_server:
            runner.train(client, round_info, three_batches, bytes(32))
        runner.personalize(client, round_info, three_batches)
        # This bypasses the feature cache, which may hold these images' features and not others'.
        loader = runner.loader(data, "train")
        with torch.no_grad(), loader.autocast():
            runner.model(loader.images(next(loader.passes())))

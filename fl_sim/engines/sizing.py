"""How many clients this machine, or a cluster, can train at once."""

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

_CUDA_CONTEXT_BYTES = 2**30
_MOST_WORKERS_PER_GPU = 8
_LIBRARY_BYTES = 3 * 2**28
_SERVER_BYTES = 2**31  # the launcher, Flower and Ray
_BY_IMAGE_BYTES = 2**30
_HELD_COPIES = 2  # the model and its initial values
_TRAINING_COPIES = 4  # gradients, Adam's two moments, and the upload


def choose_resources(plan: Plan, data: dict[str, ClientData]) -> Resources:
    settings = plan.settings
    gpus = torch.cuda.device_count() if plan.device == "cuda" else 0
    if settings.workers:
        return Resources(settings.workers, settings.threads, gpus)
    most = [
        usable_cores() // settings.threads,
        (usable_memory() - _SERVER_BYTES) // worker_bytes(plan),
    ]
    if gpus:
        largest = max(plan.split_sizes, key=lambda name: plan.split_sizes[name].n_train)
        free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in range(gpus))
        most.append(
            gpus * workers_per_gpu(free, _measure_peak_bytes(plan.job, largest, data[largest]))
        )
    elif plan.device == "mps":
        most.append(1)
    room = max(1, min(most))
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
    """One worker to a GPU unless `workers` asks for more: Ray does not tell their memory."""
    settings, on_gpus = plan.settings, plan.device == "cuda"
    nodes = [one for one in nodes if one.cpus >= settings.threads and (one.gpus or not on_gpus)]
    if not nodes:
        raise InputError(
            f"no node of the Ray cluster has {settings.threads} CPUs{' and a GPU' * on_gpus}, "
            "which a worker needs. Lower `threads`, or start the nodes with more."
        )
    gpus, each = sum(node.gpus for node in nodes) * on_gpus, settings.threads
    if settings.workers:
        return Resources(settings.workers, each, gpus, cluster_address(settings))
    fitting = [max(1, int(node.memory // worker_bytes(plan))) for node in nodes]
    if not on_gpus:
        each = max(each, *(math.ceil(n.cpus / fit) for n, fit in zip(nodes, fitting, strict=True)))
    room = sum(min(node.cpus // each, node.gpus if on_gpus else node.cpus) for node in nodes)
    workers = min(room, len(plan.split_sizes))
    return Resources(workers, settings.threads, gpus, cluster_address(settings), each)


def worker_bytes(plan: Plan) -> int:
    """Of main memory: the libraries, the model, and on a CPU all that training adds."""
    sizes = [(4 * math.prod(one.shape), one.role) for one in plan.tensors.values()]
    held = _HELD_COPIES * sum(size for size, _ in sizes)
    trained = _TRAINING_COPIES * sum(size for size, role in sizes if role != "frozen")
    batch = min(plan.settings.batch_size, max(map(plan.training_images, plan.split_sizes)))
    if plan.device == "cuda":
        return _CUDA_CONTEXT_BYTES + _LIBRARY_BYTES + held
    if plan.settings.epsilon:  # a drawn batch can be larger, and each image has its own gradient
        batch, trained = 2 * batch, trained + min(batch * trained, _BY_IMAGE_BYTES)
    return _LIBRARY_BYTES + held + trained + batch * plan.activation_bytes


def workers_per_gpu(free_bytes: int, peak_bytes: int) -> int:
    """With a fifth to spare for fragmentation."""
    return max(
        1, min(_MOST_WORKERS_PER_GPU, int(free_bytes / (1.2 * peak_bytes + _CUDA_CONTEXT_BYTES)))
    )


def _measure_peak_bytes(job: Job, client: str, data: ClientData) -> int:
    """Of the method's last phase, which is its largest: a plain step, a replayed and a short."""
    few = {
        split: replace(one, indices=one.indices[: 3 * job.settings.batch_size - 1])
        for split, one in data.items()
    }
    brief = job.settings.model_copy(update={"local_epochs": 1, "compile": False})
    torch.cuda.reset_peak_memory_stats()
    try:
        runner = create_runner(
            job.model_copy(update={"settings": brief, "noise": {client: 1}}), torch.device("cuda")
        )
        runner.train(client, RoundInfo(round=1, phase=list(runner.phases)[-1]), few, bytes(32))
        del runner
        return torch.cuda.max_memory_reserved()
    except torch.OutOfMemoryError as error:
        raise InputError(
            "one client does not fit on the GPU. Lower `batch-size`, or set `precision` to bf16."
        ) from error
    finally:
        torch.cuda.empty_cache()

"""How many clients this machine can train at once."""

from dataclasses import replace

import psutil
import torch

from fl_sim.basics.cores import usable_cores
from fl_sim.basics.errors import InputError
from fl_sim.data.selections import ClientData
from fl_sim.engines.ray import Resources, cluster_address
from fl_sim.methods.registry import workbench
from fl_sim.protocol.plan import Job, Plan, Turn

_CUDA_CONTEXT_BYTES = 2**30
_MOST_WORKERS_PER_GPU = 8
_WORKER_BYTES = 2**30


def choose_resources(plan: Plan, data: dict[str, ClientData]) -> Resources:
    settings = plan.settings
    cluster = cluster_address(settings)
    gpus = torch.cuda.device_count() if plan.device == "cuda" else 0
    if settings.workers:
        return Resources(settings.workers, settings.threads, gpus, cluster)
    if cluster:
        return Resources(plan.clients_per_round, settings.threads, gpus, cluster)
    most = [
        len(plan.holdings),
        usable_cores() // settings.threads,
        psutil.virtual_memory().total // _WORKER_BYTES,
    ]
    if gpus:
        largest = max(plan.holdings, key=lambda name: plan.holdings[name].n_train)
        free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in range(gpus))
        most.append(
            gpus * workers_per_gpu(free, _measure_peak_bytes(plan.job, largest, data[largest]))
        )
    elif plan.device == "mps":
        most.append(1)
    return Resources(max(1, min(most)), settings.threads, gpus)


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
        bench = workbench(job.model_copy(update={"settings": brief}), torch.device("cuda"))
        bench.train(client, Turn(round=1, phase=list(bench.phases)[-1]), few)
        del bench
        return torch.cuda.max_memory_reserved()
    except torch.OutOfMemoryError as error:
        raise InputError(
            "one client does not fit on the GPU. Lower `batch-size`, or set `precision` to bf16."
        ) from error
    finally:
        torch.cuda.empty_cache()

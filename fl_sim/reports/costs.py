"""A method's cost to a client in parameters and FLOPs, counted without any speed-up."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fl_sim.methods.registry import methods
from fl_sim.models.devices import preserve_torch_state
from fl_sim.models.layers import tensors_of
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER, Plan, Role
from fl_sim.tasks.registry import task_for
from fl_sim.training.context import TrainingContext
from fl_sim.training.data_loader import Batch, BatchLoader
from fl_sim.training.model_building import build_model, build_phases
from fl_sim.training.trainer import Trainer
from fl_sim.utils.code_hashes import may_be_same_code
from fl_sim.utils.errors import InputError, describe_exception

_IMAGES, _BATCH = 4, 2  # two batches, since Per-FedAvg takes them in pairs


@dataclass(frozen=True)
class Flops:
    """The FLOPs of one image's matrix products and convolutions. A multiply-add counts as two."""

    training: float
    """The FLOPs in one round of one local epoch, in the method's last phase."""
    inference: float


def parameter_count(plan: Plan, role: Role) -> int:
    return sum(math.prod(plan.tensors[name].shape) for name in plan.names(role))


class _StandInLoader(BatchLoader):
    """A loader of random images. On the device `meta`, they have a shape and no values."""

    def __init__(self, job: Job, device: str) -> None:
        self.job = job
        self.device = torch.device(device)
        self.task = task_for(job.settings)
        self.targets = self.task.blank_targets(_IMAGES, len(job.classes), job.image_size)

    def __len__(self) -> int:
        return _IMAGES

    def targets_at(self, positions: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.targets[positions]).to(self.device)

    def passes(self) -> Iterator[np.ndarray]:
        yield np.arange(_IMAGES)

    def images(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> torch.Tensor:
        return torch.rand(
            len(positions), 3, self.job.image_size, self.job.image_size, device=self.device
        )


class _OneEpochTrainer(Trainer):
    """A trainer that turns a fixed number of steps into one epoch, to count FLOPs per image."""

    def fit(self, model: nn.Module, *, steps: int | None = None, **options: Any) -> int:
        if steps:
            options["epochs"] = 1
        return super().fit(model, **options)

    def batches(self, *, epochs: int | None = None, steps: int | None = None) -> Iterator[Batch]:
        return super().batches(epochs=1 if steps else epochs)


def count_flops(plan: Plan) -> Flops | None:
    counted = flops_or_reason(plan)
    return counted if isinstance(counted, Flops) else None


def flops_or_reason(plan: Plan) -> Flops | str:
    """Count the FLOPs, or say why they cannot be counted."""
    # Runs that differ only in these settings share one count.
    neutral = {
        "local_epochs": 1,
        "batch_size": _BATCH,
        "precision": "fp32",
        "augment": "none",
        "seed": 0,
        "out": "",
        "lr": 1.0,
    }
    job = plan.job.model_copy(
        update={"run_id": "", "settings": plan.settings.model_copy(update=neutral)}
    )
    try:
        if not may_be_same_code(job.method_code, methods.code(job.settings, job.method_root)):
            return "its code has changed since it ran"
        with suppress(RuntimeError, TypeError):  # the method may need its tensors' values
            return _count(job.model_dump_json(), plan.names("frozen"), "meta")
        with preserve_torch_state():
            return _count(job.model_dump_json(), plan.names("frozen"), "cpu")
    except InputError as error:
        return str(error).partition("\n")[0].rstrip(".")
    except Exception as error:  # a user's method may raise anything
        return f"it fails on {_IMAGES} stand-in images, with {describe_exception(error)}"


@cache
def _count(job_json: str, frozen: tuple[str, ...], device: str) -> Flops:
    job = Job.model_validate_json(job_json)
    method = methods.create(job.settings, job.method_root)
    model = build_model(method, job, pretrained=False).to(device)
    loader = _StandInLoader(job, device)
    locked = [tensors_of(model)[name].requires_grad_(False) for name in frozen]
    phase = build_phases(method, model, job)[-1]
    client = SERVER if phase.on_server else job.clients[0]
    if phase.route:
        phase.route(client)
    with sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as training:
            if not phase.trains:  # one pass, with no gradient
                model(loader.images(np.arange(_IMAGES)))
            else:
                context = TrainingContext(
                    client=client,
                    round=1,
                    round_in_phase=phase.rounds,  # the last, since the first may be idle
                    loader=loader,
                    rng=np.random.default_rng(0),
                    locked=locked,
                )
                phase.train(model, _OneEpochTrainer(context))
        with FlopCounterMode(display=False) as inference, torch.no_grad():
            model.eval()(loader.images(np.arange(1)))
    return Flops(training.get_total_flops() / _IMAGES, inference.get_total_flops())

"""What a method costs a client in storage and arithmetic, counted on the plain computation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fl_sim.methods.registry import methods
from fl_sim.models.layers import tensors_of
from fl_sim.objectives.registry import objective_for
from fl_sim.protocol.plan import SERVER, Job, Plan, Role
from fl_sim.training.data_loader import BatchLoader
from fl_sim.training.model_building import build_model, phases_of
from fl_sim.training.trainer import Trainer
from fl_sim.utils.errors import InputError

_IMAGES, _BATCH = 4, 2  # two batches, since Per-FedAvg takes them in pairs


@dataclass(frozen=True)
class Flops:
    """For one image, in matrix products and convolutions, a multiply-add counting as two."""

    training: float
    """In one round of one local epoch, in the method's last phase."""
    inference: float


def parameter_count(plan: Plan, role: Role) -> int:
    return sum(math.prod(plan.tensors[name].shape) for name in plan.names(role))


class _BlankFeed(BatchLoader):
    """Images that have a shape and no values, so that counting computes nothing."""

    def __init__(self, job: Job) -> None:
        self.job, self.device = job, torch.device("meta")
        self.objective = objective_for(job.settings)
        findings = np.zeros((_IMAGES, len(job.classes)), np.float32)
        self.targets = findings if job.settings.is_multi_label else np.zeros(_IMAGES, np.int64)

    def __len__(self) -> int:
        return _IMAGES

    def images(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> torch.Tensor:
        return torch.empty(
            len(positions), 3, self.job.image_size, self.job.image_size, device=self.device
        )


class _ByEpoch(Trainer):
    """A number of steps does not grow with the images, so it is counted as one pass over them."""

    def _positions(self, epochs: int | None, steps: int | None) -> Iterator[np.ndarray]:
        return super()._positions(1 if steps else epochs, None)


def count_flops(plan: Plan) -> Flops | None:
    """None for a user's method that cannot be imported here, or that needs real values."""
    neutral = {
        "local_epochs": 1,
        "batch_size": _BATCH,
        "precision": "fp32",
        "seed": 0,
        "out": "",
        "lr": 1.0,
    }
    job = plan.job.model_copy(
        update={"run_id": "", "settings": plan.settings.model_copy(update=neutral)}
    )
    try:
        return _count(job.model_dump_json(), plan.names("frozen"))
    except (InputError, RuntimeError):
        return None


@cache
def _count(job_json: str, frozen: tuple[str, ...]) -> Flops:
    job = Job.model_validate_json(job_json)
    method = methods.create(job.settings, job.method_root)
    model, loader = build_model(method, job, pretrained=False).to("meta"), _BlankFeed(job)
    locked = [tensors_of(model)[name].requires_grad_(False) for name in frozen]
    phase = phases_of(method, model, job)[-1]
    client = SERVER if phase.on_server else job.clients[0]
    if phase.route:
        phase.route(client)
    with sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as training:
            if phase.solves:  # one pass, with no gradient
                model(loader.images(np.arange(_IMAGES)))
            else:
                rng = np.random.default_rng(0)  # in the last round, since the first may be idle
                phase.train(
                    model, _ByEpoch(loader, client, 1, rng, locked, round_in_phase=phase.rounds)
                )
        with FlopCounterMode(display=False) as inference, torch.no_grad():
            model.eval()(loader.images(np.arange(1)))
    return Flops(training.get_total_flops() / _IMAGES, inference.get_total_flops())

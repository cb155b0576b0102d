"""How much matrix arithmetic a job needs, and how fast this machine can do any."""

import time
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fl_sim.data.selections import ClientData
from fl_sim.methods.registry import create_runner
from fl_sim.models.speedups.onednn import linear
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import RoundInfo
from fl_sim.training.feature_store import FeatureStore, TokenReader
from fl_sim.utils.cores import usable_cores

FIRST_TURN = RoundInfo(round=1, phase="train")


@dataclass(frozen=True)
class Operations:
    """Floating-point operations in matrix products, for one image in one round."""

    train: float
    evaluate: float


def first_images(data: ClientData, count: int) -> ClientData:
    return {split: replace(one, indices=one.indices[:count]) for split, one in data.items()}


def _blank_tokens(store: FeatureStore) -> TokenReader:
    values = np.zeros((len(store.loader), store.cache.token_bytes // 4), np.float32)
    model: Any = store.model
    return values.reshape(len(store.loader), -1, model.embed_dim).__getitem__


def count_operations(job: Job, data: ClientData, shortcuts: bool) -> Operations:
    settings = job.settings.model_copy(update={"compile": False, "precision": "fp32"})
    runner = create_runner(
        job.model_copy(update={"settings": settings}), torch.device("meta"), shortcuts
    )
    on_gpu = settings.device == "cuda"  # which takes another way through the last block
    client, image = job.clients[0], first_images(data, 1)
    with (
        patch("fl_sim.models.speedups.class_token._is_launch_bound", return_value=on_gpu),
        # Cached tokens cost no arithmetic after the first round, and have no values here.
        patch("fl_sim.training.speedups.weights_key", return_value="any"),
        patch.object(FeatureStore, "tokens", _blank_tokens),
    ):
        with FlopCounterMode(display=False) as training:
            runner.train(client, FIRST_TURN, image)
        cache = runner._feature_cache(client, runner.phases[FIRST_TURN.phase])  # noqa: SLF001
        with FlopCounterMode(display=False) as evaluation:
            runner.loader(image, "test").predictor(runner.model, cache)(np.arange(1))
    return Operations(training.get_total_flops(), evaluation.get_total_flops())


def wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def peak_rate(device: str, precision: str) -> float:
    """Operations a second: the best of some large square products, on all cores or on the GPU."""
    torch.set_num_threads(usable_cores())
    dtype, best = torch.bfloat16 if precision == "bf16" else torch.float32, 0.0
    for side in (4096, 8192) if device == "cuda" else (512, 1024, 2048):
        left, right = torch.randn(2, side, side, device=device, dtype=dtype)
        for _ in range(8):
            wait_for(device)
            started = time.perf_counter()
            linear(left, right, None)
            wait_for(device)
            best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best

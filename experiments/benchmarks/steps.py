"""What a FedPerfix step costs over a FedAvg step, beside what its arithmetic explains."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch
from arithmetic import FIRST_TURN, count_operations, first_images, wait_for
from medians import spread, table
from workloads import LORA, SMALL, VIT_S, Settings, generate, prepare

from fl_sim.data.selections import ClientData
from fl_sim.methods.registry import create_runner
from fl_sim.privacy.secure_random import simulated_secret
from fl_sim.training.model_runner import ModelRunner

_CASES: dict[str, dict[str, tuple[Settings, int, int]]] = {
    # By device and label: the settings, FedPerfix's `hidden`, and the steps in one timing.
    "cpu": {
        "vit_mini, batch 32": ({}, 64, 10),
        "ViT-S/16 at 224, batch 4": (VIT_S | {"batch_size": 4}, 256, 1),
    },
    "cuda": {
        "ViT-S/16 at 224, batch 64, fp32": (VIT_S, 256, 10),
        "ViT-S/16 at 224, batch 64, bf16": (VIT_S | {"precision": "bf16"}, 256, 20),
    },
}


def compare_steps(device: str, timings: int, scratch: Path) -> str:
    common = SMALL | generate(scratch, 2, train=1280, test=100)
    common |= {"device": device, "local_epochs": 1, "cache_dir": str(scratch / "cache")}
    torch.set_num_threads(1)  # as in a worker
    rows = [
        {"": label, **_compare(common | settings, hidden, steps, timings)}
        for label, (settings, hidden, steps) in _CASES[device].items()
    ]
    return table(f"A step of FedPerfix and of FedAvg on {device}", rows)


def _compare(settings: Settings, hidden: int, steps: int, timings: int) -> dict[str, str]:
    fedperfix = {"method": "fedperfix", "method_args": {"hidden": hidden}}
    prepared = [prepare(settings), prepare(settings | fedperfix)]
    jobs, device = [one.plan.job for one in prepared], settings["device"]
    client = jobs[0].clients[0]
    data = first_images(prepared[0].data[client], steps * settings["batch_size"])
    benches = [create_runner(job, torch.device(device)) for job in jobs]

    def milliseconds(runner: ModelRunner) -> float:
        started = time.perf_counter()
        runner.train(client, FIRST_TURN, data)
        wait_for(device)
        return 1e3 * (time.perf_counter() - started) / steps

    _, *pairs = [[milliseconds(runner) for runner in benches] for _ in range(1 + timings)]
    plain, prefixed = (count_operations(job, data, shortcuts=True).train for job in jobs)
    return {
        "FedAvg, ms": spread([pair[0] for pair in pairs], 1),
        "FedPerfix, ms": spread([pair[1] for pair in pairs], 1),
        "Time": spread([pair[1] / pair[0] for pair in pairs], 2),
        "Arithmetic": f"{prefixed / plain:.2f}",
    }


def compare_private_steps(timings: int, scratch: Path) -> str:
    """By the epoch, over a new draw each time, since a drawn batch's size varies."""
    settings = SMALL | generate(scratch, 2, train=32, test=4) | LORA | {"batch_size": 16}
    del settings["model"]
    settings |= {"local_epochs": 1, "cache_dir": str(scratch / "cache")}
    torch.set_num_threads(1)
    prepared = [prepare(settings), prepare(settings | {"epsilon": 3})]
    benches = [create_runner(one.plan.job, torch.device("cpu")) for one in prepared]
    client = prepared[0].plan.job.clients[0]

    data = [one.data[client] for one in prepared]
    stated = prepared[1].plan.split_sizes[client]
    data.append({split: replace(one, stated=stated) for split, one in data[1].items()})
    cases = list(zip([*benches, benches[1]], data, strict=True))

    def milliseconds(runner: ModelRunner, images: ClientData, draw: int) -> float:
        started = time.perf_counter()
        runner.train(client, FIRST_TURN, images, simulated_secret(draw))
        return 1e3 * (time.perf_counter() - started) / 2

    _, *times = [[milliseconds(*case, draw) for case in cases] for draw in range(1 + timings)]
    plain, noisy, limited = (mean(one) for one in zip(*times, strict=True))
    row = {
        "Plain, ms": f"{plain:,.0f}",
        "Private, ms": f"{noisy:,.0f}",
        "Ratio": f"{noisy / plain:.2f}",
        "Under a site's limit, ms": f"{limited:,.0f}",
    }
    return table("A LoRA step on DINOv2-small, batch 16", [row])

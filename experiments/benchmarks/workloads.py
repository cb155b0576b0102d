"""The work that the speed benchmark gives out, as fl-sim's settings."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fl_sim.runs.plan.defaults import resolve
from fl_sim.runs.plan.planning import Prepared, plan_simulation
from fl_sim.settings.fields import validate
from fl_sim.settings.files import read_settings

Settings = dict[str, Any]

IDLE = "idle:Idle"
SMALL: Settings = read_settings("small-workload.toml", Path(__file__).parents[1]) | {
    "method": "fedavg",
    "device": "cpu",
}
VIT_S: Settings = {"model": "vit_small_patch16_224", "batch_size": 64, "lr": 0.01}
LORA: Settings = {
    "method": "lora",
    "weights": "facebook/dinov2-small",
    "image_size": 112,
    "optimizer": "adamw",
    "lr": 1e-3,
}


@dataclass(frozen=True)
class Race:
    """Entrants that take turns. The first is the one that the others are compared with."""

    title: str
    entrants: dict[str, tuple[str, Settings]]
    """By label: a name in contenders.CONTENDERS, and its settings."""


def generate(folder: Path, clients: int, train: int, test: int) -> Settings:
    """Noise over one of 100 patterns, `train` and `test` images to a client, and its split.

    The images depend on their total alone, so that two numbers of clients can share them.
    """
    total, rng = clients * (train + test), np.random.default_rng(0)
    data, split = folder / f"{total}.npz", folder / f"{total}-{clients}.csv"
    patterns = rng.integers(0, 128, (100, 4, 4, 3), np.uint8).repeat(8, axis=1).repeat(8, axis=2)
    labels = rng.permutation(total) % len(patterns)
    images = patterns[labels] + rng.integers(0, 128, (total, 32, 32, 3), np.uint8)
    cut = clients * train
    parts = {"train_images": images[:cut], "test_images": images[cut:]}
    np.savez(data, **parts, train_labels=labels[:cut], test_labels=labels[cut:])
    with split.open("w", newline="") as file:
        rows = [(i, f"c{i % clients:04}", "train" if i < cut else "test") for i in range(total)]
        csv.writer(file).writerows([("index", "client", "split"), *rows])
    return {"data": str(data), "partition": str(split), "min_samples": 1}


def _on_each(settings: Settings, *contenders: str) -> dict[str, tuple[str, Settings]]:
    return {name: (name, settings) for name in contenders}


def small(files: Settings, scratch: Path) -> Race:
    settings = SMALL | (files or generate(scratch, 32, train=562, test=188))
    entrants = _on_each(settings, "plain loop", "fl-sim, ray", "fl-sim, inline", "Flower", "pfl")
    entrants |= _on_each(settings, "fl-sim, earlier release")
    return Race("The small workload" + ("" if files else ", on generated images"), entrants)


def adapters(files: Settings, scratch: Path, method: str, precision: str, depth: int = 0) -> Race:
    """Four clients, each with 96 training and 32 test images of ten classes."""
    source = np.load((files or generate(scratch, 32, train=562, test=188))["data"])
    chosen = np.flatnonzero(source["train_labels"].ravel() < 10)[:512]
    few = generate(scratch, 4, train=96, test=32)
    np.savez(
        few["data"],
        **{
            f"{split}_{what}": source[f"train_{what}"][part]
            for split, part in (("train", chosen[:384]), ("test", chosen[384:]))
            for what in ("images", "labels")
        },
    )
    settings = (
        SMALL | LORA | few | {"rounds": 4, "fraction": 1, "local_epochs": 1, "batch_size": 16}
    )
    settings |= {"method": method, "precision": precision, "mean": 0.5, "std": 0.5}
    settings |= {
        "interpolation": "bilinear",
        "method_args": {} if method == "lora" else {"hidden": 32, "init": "zero"},
    }
    del settings["model"]
    title = f"{method} on DINOv2-small, {precision}"
    if depth:
        settings["method_args"] |= {"depth": depth}
        title += f", in the last {depth} blocks"
    return Race(title, _on_each(settings, "PEFT loop", "fl-sim, ray"))


def options(files: Settings, scratch: Path) -> Race:
    settings = SMALL | (files or generate(scratch, 32, train=562, test=188)) | {"rounds": 6}
    changes = {"fp32": {}, "bf16": {"precision": "bf16"}, "compile": {"compile": True}}
    entrants = {label: ("fl-sim, ray", settings | one) for label, one in changes.items()}
    return Race("Six rounds of the small workload, with bf16 or compiled", entrants)


def overhead(files: Settings, scratch: Path) -> Race:
    # Whole ViT-S weights travel, and each client is scored on one image of four patches.
    settings = SMALL | VIT_S | generate(scratch, 64, train=1, test=1)
    settings |= {"method": IDLE, "image_size": 32, "fraction": 0.125, "rounds": 4}
    entrants = _on_each(settings, "Flower", "fl-sim, ray", "fl-sim, inline")
    return Race("ViT-S with training switched off", entrants)


def _by_clients(title: str, change: Callable[[int], Settings]) -> Race:
    return Race(title, {f"{n:,} clients": ("fl-sim, ray", SMALL | change(n)) for n in (100, 1000)})


def scale(files: Settings, scratch: Path) -> Race:
    return _by_clients(
        "The same 24,000 images on more clients",
        lambda n: generate(scratch, n, 18_000 // n, 6000 // n) | {"rounds": 3},
    )


def memory(files: Settings, scratch: Path) -> Race:
    # Three clients in four train at least once, and so have a second model to keep.
    apfl = {"method": "apfl", "rounds": 2, "fraction": 0.5, "local_epochs": 1}
    return _by_clients(
        "APFL on more clients", lambda n: generate(scratch, n, 2000 // n, 1000 // n) | apfl
    )


def mixtures(files: Settings, scratch: Path) -> Race:
    # Every client trains, and so the server makes a model for each.
    fedamp = {"method": "fedamp", "rounds": 2, "fraction": 1.0, "local_epochs": 1, "eval_every": 1}
    return _by_clients(
        "FedAMP on more clients", lambda n: generate(scratch, n, 2000 // n, 1000 // n) | fedamp
    )


def _on_a_gpu(scratch: Path, precision: str, rounds: int) -> Race:
    settings = SMALL | VIT_S | generate(scratch, 64, train=700, test=236)
    settings |= {"device": "cuda", "precision": precision, "fraction": 0.125, "rounds": rounds}
    entrants = _on_each(settings, "plain loop", "fl-sim, inline", "fl-sim, ray")
    return Race(f"ViT-S/16 at 224 on a GPU, {precision}", entrants)


RACES: dict[str, Callable[[Settings, Path], Race]] = {
    "small": small,
    "lora": partial(adapters, method="lora", precision="fp32"),
    "lora-last": partial(adapters, method="lora", precision="fp32", depth=4),
    "lora-bf16": partial(adapters, method="lora", precision="bf16"),
    "prefixes": partial(adapters, method="fedperfix-prefix-only", precision="fp32"),
    "options": options,
    "overhead": overhead,
    "scale": scale,
    "memory": memory,
    "mixtures": mixtures,
    "gpu-fp32": lambda _, scratch: _on_a_gpu(scratch, "fp32", rounds=3),
    "gpu-bf16": lambda _, scratch: _on_a_gpu(scratch, "bf16", rounds=5),
}


def prepare(settings: Settings) -> Prepared:
    return plan_simulation(resolve(validate(settings)))

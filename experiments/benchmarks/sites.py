"""A round on real sites over loopback. Run it on an idle machine.

With --release DIR, an earlier release's files race too. docs/speed.md has the figures.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import huggingface_hub.constants
import numpy as np
import psutil
import tomli_w
from measuring import measure
from medians import spread, table
from PIL import Image

from fl_sim.engines.processes import free_port

CHECKOUT = Path(__file__).resolve().parents[2]
FL_SIM = [sys.executable, "-P", "-m", "fl_sim"]
PARTS = ["race", "masks", "memory"]
_COMMON = {"local-epochs": 1, "batch-size": 8, "method": "fedperfix"}
WORKLOADS: dict[str, dict[str, Any]] = {
    "next to nothing": _COMMON
    | {"rounds": 6, "model-args": {"embed_dim": 16, "depth": 2, "num_heads": 2}},
    "ViT-S": _COMMON | {"rounds": 4, "model": "vit_small_patch16_224"},
}


@dataclass(frozen=True)
class Federation:
    folder: Path
    environment: dict[str, str]
    sites: list[subprocess.Popen[bytes]]

    def call(self, *words: object) -> str:
        command = [*FL_SIM, *map(str, words)]
        return subprocess.check_output(command, cwd=self.folder, env=self.environment, text=True)

    def round_seconds(self, settings: dict[str, Any]) -> float:
        """The mean without the first round and the last, which also start and end things."""
        out = Path(tempfile.mkdtemp(dir=self.folder))
        (file := out.with_suffix(".toml")).write_text(tomli_w.dumps(settings))
        command = [*FL_SIM, "run", file, "--federation", "kits/server", "--out", out]
        with (self.folder / "run.log").open("w") as log:
            options = {"cwd": self.folder, "env": self.environment, "stdout": log, "stderr": log}
            ends = measure(command, out / "metrics.jsonl", **options).line_seconds
        if json.loads((out / "summary.json").read_text())["left_out"]:
            sys.exit(f"a site was left out of a round in {out}")
        return (ends[-2] - ends[0]) / (len(ends) - 2)

    def megabytes(self) -> float:
        """The own pages of all the first site's processes."""
        site = psutil.Process(self.sites[0].pid)
        memories = [one.memory_info() for one in (site, *site.children(recursive=True))]
        return sum(one.rss - one.shared for one in memories) / 1e6


@contextmanager
def federation(code: Path, folder: Path, names: str = "ab") -> Iterator[Federation]:
    """Each site has 10 images, of which 8 make its one batch."""
    folder.mkdir()
    environment = os.environ | {"PYTHONPATH": str(code), "XDG_CACHE_HOME": str(folder / "cache")}
    environment["HF_HOME"] = huggingface_hub.constants.HF_HOME
    made, rng = Federation(folder, environment, []), np.random.default_rng(0)
    address = ["--host", "127.0.0.1", "--port", free_port()]
    made.call("provision", *address, "--sites", ",".join(names), "--out", "kits")
    with ExitStack() as stack:

        def start(name: str, *words: str) -> subprocess.Popen[bytes]:
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = subprocess.Popen(
                [*FL_SIM, *words], cwd=folder, env=environment, stdout=log, stderr=log
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        start("server", "serve", "kits/server")
        for name in names:
            for number in range(10):
                (file := folder / name / str(number % 2) / f"{number}.png").parent.mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(file)
            made.sites.append(start(name, "site", f"kits/{name}", "--data", name))
        yield made


def race(release: Path | None, repeats: int, scratch: Path) -> str:
    codes = {"checkout": CHECKOUT}
    if release:
        codes["release"] = release.absolute()
    seconds: dict[tuple[str, str], list[float]] = {(w, c): [] for w in WORKLOADS for c in codes}
    for repeat in range(repeats):
        for label in reversed(codes) if repeat % 2 else codes:
            with federation(codes[label], scratch / f"{label}-{repeat}") as sites:
                for workload, settings in WORKLOADS.items():
                    seconds[workload, label].append(sites.round_seconds(settings))
                    print(label, workload, seconds[workload, label], file=sys.stderr)
    rows = [
        {"": workload} | {f"The {label}, s": spread(seconds[workload, label], 2) for label in codes}
        for workload in WORKLOADS
    ]
    return table("A round on two sites", rows)


def masking(weights: str, repeats: int, scratch: Path) -> str:
    settings = _COMMON | {"method": "lora", "weights": weights, "image-size": 224, "rounds": 6}
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with federation(CHECKOUT, scratch / "masks", "abc") as sites:
        everyone = [sites.call("pin", f"kits/{name}").split()[3] for name in "abc"]
        for name in "abc":
            sites.call("pin", f"kits/{name}", *everyone)
        for repeat in range(repeats):
            for masks in reversed(seconds) if repeat % 2 else seconds:
                seconds[masks].append(sites.round_seconds(settings | {"secure-aggregation": masks}))
    row = {
        "Plain, s": spread(seconds[False], 2),
        "Masked, s": spread(seconds[True], 2),
        "Ratio": f"{median(seconds[True]) / median(seconds[False]):.2f}",
    }
    return table("A LoRA round on three sites", [row])


def memory(scratch: Path) -> str:
    """Of one command's five runs, which one worker serves."""
    settings = _COMMON | {"rounds": 20, "grid": {"seed": list(range(5))}}
    readings: list[float] = []
    with federation(CHECKOUT, scratch / "memory") as sites:
        (sites.folder / "grid.toml").write_text(tomli_w.dumps(settings))
        command = [*FL_SIM, "sweep", "grid.toml", "--federation", "kits/server", "--out", "sweep"]
        with subprocess.Popen(
            command, cwd=sites.folder, env=sites.environment, stderr=subprocess.PIPE, text=True
        ) as sweep:
            readings += [sites.megabytes() for line in sweep.stderr or () if line[:6] == "round "]
    if sweep.returncode:
        sys.exit("the sweep failed")
    rows = [
        {"Rounds": f"{at + 1}–{at + 20}", "Memory, MB": spread(readings[at : at + 20], 0)}
        for at in range(0, len(readings), 20)
    ]
    return table("One site's memory over five runs", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="as `git archive` gives it")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--weights", default="facebook/dinov2-small", help="for the part masks")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    arguments = parser.parse_args()
    if arguments.release and not (arguments.release / "fl_sim").is_dir():
        parser.error("--release should be a folder with fl_sim/ in it")
    with tempfile.TemporaryDirectory() as scratch:
        if "race" in arguments.parts:
            print(race(arguments.release, arguments.repeats, Path(scratch)), flush=True)
        if "masks" in arguments.parts:
            print(masking(arguments.weights, arguments.repeats, Path(scratch)), flush=True)
        if "memory" in arguments.parts:
            print(memory(Path(scratch)))


if __name__ == "__main__":
    main()

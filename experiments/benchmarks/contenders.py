"""How each program is started on a workload, in a folder of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w
from measuring import Measurement, measure
from workloads import IDLE

from fl_sim.engines import reaper
from fl_sim.engines.processes import free_port, quiet_environment
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.utils.cores import usable_cores
from fl_sim.utils.seeds import derive_seed

HERE = Path(__file__).resolve().parent
RIVALS = HERE / "rivals"
RELEASE = "fl-sim, earlier release"


@dataclass(frozen=True)
class Entry:
    plan: Plan
    folder: Path
    pfl_python: str | Path = ""
    release: Path | None = None

    @property
    def out(self) -> Path:
        return self.folder / "run"

    def measure(self, command: list[Any], **options: Any) -> Measurement:
        with (self.folder / "log.txt").open("w") as log:
            options |= {"cwd": HERE, "stdout": log, "stderr": subprocess.STDOUT}
            return measure(command, self.out / "metrics.jsonl", **options)


def _fl_sim(entry: Entry, engine: str) -> Measurement:
    # The cache is new each time, since the rivals also read the images each time.
    settings = entry.plan.settings.as_written() | {"engine": engine, "out": str(entry.out)}
    settings["cache-dir"] = str(entry.folder / "cache")
    if engine == "inline":  # one client at a time, so it gets the cores, as the plain loop does
        settings["threads"] = usable_cores()
    (file := entry.folder / "settings.toml").write_text(tomli_w.dumps(settings))
    return entry.measure([sys.executable, "-m", "fl_sim", "run", file])


def _release(entry: Entry) -> Measurement:
    """It is given only the keys that differ from today's defaults, since it knows fewer."""
    defaults, given = Settings().as_written(), entry.plan.settings.as_written()
    settings = {key: one for key, one in given.items() if one != defaults.get(key)}
    settings |= {"out": str(entry.out), "cache-dir": str(entry.folder / "cache")}
    del settings["dicom-decoding"]
    (file := entry.folder / "settings.toml").write_text(tomli_w.dumps(settings))
    environment = os.environ | {"PYTHONPATH": str(entry.release)}
    return entry.measure([sys.executable, "-m", "fl_sim", "run", file], env=environment)


def _write_task(entry: Entry) -> None:
    plan, settings = entry.plan, entry.plan.settings
    task = settings.model_dump(mode="json") | {
        "client_names": sorted(plan.split_sizes),
        "class_count": len(plan.job.classes),
        "image_size": plan.job.image_size,
        "local_epochs": 0 if settings.method == IDLE else settings.local_epochs,
        "schedule": [plan.sample(number) for number in range(1, plan.rounds + 1)],
        "weights_seed": derive_seed(settings.seed, "weights"),
    }
    entry.out.mkdir()
    (entry.out / "task.json").write_text(json.dumps(task))


def _script(entry: Entry, python: str, name: str) -> Measurement:
    _write_task(entry)
    return entry.measure([python, RIVALS / name, entry.out])


def _flower(entry: Entry) -> Measurement:
    """One core to a client, so that Flower too trains clients side by side."""
    _write_task(entry)
    config = entry.folder / "run-config.toml"
    config.write_text(tomli_w.dumps({"folder": str(entry.out)}))
    resources = f"num-supernodes={len(entry.plan.split_sizes)} client-resources-num-cpus=1"
    command = ["flwr", "run", RIVALS, "--stream", "-c", config, "--federation-config", resources]
    home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets; the reaper removes it
    environment = quiet_environment(home) | {
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "RAY_ADDRESS": "local",
    }
    guarded = [sys.executable, "-P", reaper.__file__, home, 0, *command]
    return entry.measure(guarded, env=environment, stdin=subprocess.PIPE)


CONTENDERS: dict[str, Callable[[Entry], Measurement]] = {
    "fl-sim, ray": partial(_fl_sim, engine="ray"),
    "fl-sim, inline": partial(_fl_sim, engine="inline"),
    RELEASE: _release,
    "plain loop": lambda entry: _script(entry, sys.executable, "plain_loop.py"),
    "PEFT loop": lambda entry: _script(entry, sys.executable, "peft_loop.py"),
    "Flower": _flower,
    "pfl": lambda entry: _script(entry, entry.pfl_python, "pfl_run.py"),
}

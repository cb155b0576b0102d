"""fl-sim beside a plain PyTorch loop, stock Flower and pfl. Run it on an idle machine.

python speed.py --out DIR; docs/speed.md explains the tables.
"""

import argparse
import platform
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from contenders import CONTENDERS, RELEASE
from races import run_race
from steps import compare_private_steps, compare_steps
from turn_profile import profile_turn
from workloads import RACES

from fl_sim.utils.cores import usable_cores

PFL = "pfl[pytorch]==0.6.0"
STEPS = {"steps": "cpu", "gpu-steps": "cuda"}
PARTS = [*RACES, *STEPS, "private-steps", "profile"]
_NEED_RAY = ("fl-sim, ray", "Flower")
_TIMINGS_PER_REPEAT = 10


def read_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=path, help="the small workload's .npz; else generated")
    parser.add_argument("--partition", type=path, help="its split, as index,client,split")
    parser.add_argument("--out", type=path, required=True, help="gets speed.md and speed.jsonl")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--pfl-python", type=path, help="by default, installed in OUT/pfl")
    parser.add_argument("--release", type=path, help="an earlier one's files, to race it too")
    parser.add_argument("--without", nargs="+", choices=CONTENDERS, default=[], metavar="PROGRAM")
    arguments = parser.parse_args()
    if bool(arguments.data) != bool(arguments.partition):
        parser.error("give both --data and --partition, or neither")
    for file in filter(None, (arguments.data, arguments.partition, arguments.pfl_python)):
        if not file.is_file():
            parser.error(f"the file {file} does not exist")
    if (earlier := arguments.out / "speed.jsonl").exists():
        parser.error(f"{earlier} holds an earlier run. Choose another --out")
    return arguments


def install_pfl(folder: Path) -> Path:
    """In an environment of its own, with the PyTorch and timm that the others use."""
    same = [f"{name}=={version(name).split('+')[0]}" for name in ("torch", "torchvision", "timm")]
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    if subprocess.run([python, "-m", "pip", "install", "--quiet", PFL, *same]).returncode:
        sys.exit("pip could not install pfl. Give --pfl-python or --without pfl.")
    return python


def describe_machine() -> str:
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{usable_cores()} cores of {names[0] if names else platform.processor()} "
        f"({torch.backends.cpu.get_cpu_capability()}), {gpu}; Python {platform.python_version()}, "
        f"PyTorch {torch.__version__}, timm {version('timm')}, Flower {version('flwr')}.\n"
    )


def run_part(part: str, arguments: argparse.Namespace, scratch: Path) -> str:
    if part.startswith("gpu") and not torch.cuda.is_available():
        return f"Skipped {part}: it needs a CUDA GPU.\n"
    if part == "profile":
        return profile_turn(scratch)
    if part == "private-steps":
        return compare_private_steps(_TIMINGS_PER_REPEAT * arguments.repeats, scratch)
    if part in STEPS:
        return compare_steps(STEPS[part], _TIMINGS_PER_REPEAT * arguments.repeats, scratch)
    files = {"data": str(arguments.data), "partition": str(arguments.partition)}
    race = RACES[part](files if arguments.data else {}, scratch)
    absent = {} if find_spec("ray") else dict.fromkeys(_NEED_RAY, "Ray is not installed")
    absent |= {} if find_spec("peft") else {"PEFT loop": "peft is not installed"}
    absent |= {} if arguments.release else {RELEASE: "there is no --release"}
    absent |= dict.fromkeys(arguments.without, "--without names it")
    able = {label: one for label, one in race.entrants.items() if one[0] not in absent}
    skipped = "".join(
        f"Skipped {part} for {label}: {absent[contender]}.\n"
        for label, (contender, _) in race.entrants.items()
        if contender in absent
    )
    if not able:
        return skipped
    pfl = (arguments.pfl_python or install_pfl(arguments.out / "pfl")) if "pfl" in able else ""
    raw = arguments.out / "speed.jsonl"
    race = replace(race, entrants=able)
    return run_race(race, arguments.repeats, scratch, raw, pfl, arguments.release) + skipped


def main() -> None:
    arguments = read_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    sections = [describe_machine()]
    print(sections[0], flush=True)
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
            sections.append(run_part(part, arguments, Path(scratch)))
        print(sections[-1], flush=True)
        (arguments.out / "speed.md").write_text("\n".join(sections), encoding="utf-8")


if __name__ == "__main__":
    main()

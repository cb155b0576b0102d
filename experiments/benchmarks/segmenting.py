"""How peak memory grows with the number of masks that are scored, and of volumes in a run."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from measuring import measure
from medians import table
from PIL import Image

FL_SIM = [sys.executable, "-m", "fl_sim"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# A small network, so that its own memory hides no growth.
RECIPE = [
    *("--task", "segmentation", "--method", "fedavg", "--engine", "inline", "--backbone-lr", "0"),
    *("--partition", "iid", "--clients", "2", "--rounds", "1", "--local-epochs", "1"),
    *("--batch-size", "8", "--lr", "5e-3"),
]


def drawn(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Make noise with a bright box, and the box's mask."""
    mask = np.zeros(shape, np.uint8)
    starts = [rng.integers(1, side // 2) for side in shape]
    mask[tuple(slice(at, at + side // 3) for at, side in zip(starts, shape, strict=True))] = 1
    return rng.integers(0, 100, shape, np.uint8) + 100 * mask, mask


def write_set(folder: Path, count: int, are_volumes: bool) -> Path:
    rng = np.random.default_rng(count)
    for number in range(count):
        pair = drawn(rng, (128, 128, 24) if are_volumes else (256, 256))
        for kind, values in zip(("images", "masks"), pair, strict=True):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            if are_volumes:
                volume = nibabel.Nifti1Image(values, np.diag([1, 1, 4, 1]))
                nibabel.save(volume, folder / kind / f"{number}.nii")
            else:
                Image.fromarray(values).save(folder / kind / f"{number}.png", compress_level=0)
    return folder


def row(name: str, count: int, words: list[str | Path]) -> dict[str, str]:
    result = measure([*FL_SIM, *words], **QUIET)
    seconds, memory = f"{result.seconds:.0f}", f"{result.peak_megabytes:,.0f}"
    return {name: f"{count:,}", "Time, s": seconds, "Peak memory, MB": memory}


def masks(folder: Path) -> str:
    cache = ["--cache-dir", folder / "cache"]
    own = ["--data", write_set(folder / "own", 200, False), "--image-size", "128"]
    measure([*FL_SIM, "run", *RECIPE, *cache, *own, "--out", folder / "run"], **QUIET)
    measure([*FL_SIM, "export", folder / "run", "--out", folder / "model"], **QUIET)
    rows = []
    for count in (1000, 10_000):
        data = ["--data", write_set(folder / f"set{count}", count, False)]
        words = ["evaluate", folder / "model", *cache, *data, "--out", folder / f"out{count}"]
        rows.append(row("Images", count, words))
    return table("Evaluating masks of 256 x 256, from an empty cache", rows)


def volumes(folder: Path) -> str:
    rows = []
    for count in (50, 500):
        data = ["--data", write_set(folder / f"set{count}", count, True), "--image-size", "64"]
        places = ["--cache-dir", folder / "cache", "--out", folder / f"run{count}"]
        rows.append(row("Volumes", count, ["run", *RECIPE, *data, *places]))
    return table("A round on volumes of 128 x 128 x 24, from an empty cache", rows)


def main() -> None:
    parts = {"masks": masks, "volumes": volumes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(parts[name](Path(scratch)), flush=True)


if __name__ == "__main__":
    main()

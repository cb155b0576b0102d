"""The time and memory of `fl-sim evaluate` on 10,000 and on 100,000 image files."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure
from medians import table
from PIL import Image

FL_SIM = [sys.executable, "-m", "fl_sim"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def write_manifest(folder: Path, name: str, images: int, seed: int) -> Path:
    """Write 32-pixel images of five grades, two to a patient, with a sex and an age."""
    rng, rows = np.random.default_rng(seed), ["path,label,client,group,sex,age"]
    (folder / name).mkdir()
    for number in range(images):
        patient = number // 2
        pixels = rng.normal(60 + 20 * (patient % 5) + rng.normal(0, 15), 30, (32, 32, 3))
        path = f"{name}/{number}.png"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / path, compress_level=0)
        traits = ("ab"[patient % 2], f"{name}{patient}", "FFM"[patient % 3], 30 + patient % 59)
        rows.append(",".join(map(str, (path, patient % 5, *traits))))
    (manifest := folder / f"{name}.csv").write_text("\n".join(rows) + "\n")
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    sizes = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        common = ["--cache-dir", folder / "cache", "--positive", "2,3,4"]
        data = ["--data", write_manifest(folder, "own", 400, 0)]
        recipe = ["--method", "closed-form", "--engine", "inline", "--report", "false"]
        measure([*FL_SIM, "run", *common, *data, *recipe, "--out", folder / "run"], **QUIET)
        measure([*FL_SIM, "export", folder / "run", "--out", folder / "model"], **QUIET)
        rows = []
        for images in sizes:
            data = ["--data", write_manifest(folder, f"set{images}", images, images)]
            report = ["--subgroups", "sex,age:50:70", "--out", folder / f"out{images}"]
            result = measure(
                [*FL_SIM, "evaluate", folder / "model", *common, *data, *report], **QUIET
            )
            seconds, memory = f"{result.seconds:.1f}", f"{result.peak_megabytes:,.0f}"
            rows.append({"Images": f"{images:,}", "Time, s": seconds, "Peak memory, MB": memory})
    print(table("Evaluating vit_mini, from an empty cache", rows))


if __name__ == "__main__":
    main()

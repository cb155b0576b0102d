"""How checking and caching grow with the number of images: python caching.py

The last row stores the smaller set at 320 pixels, so that its cache is larger than the process.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure
from PIL import Image

CLASSES = 10


def write_images(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder := root / f"class{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=0)


def main() -> None:
    print("| Images | Side | Cache, MB | Seconds | Seconds once cached | Peak memory, MB |")
    print("|---:|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        for count, side in ((10_000, 32), (100_000, 32), (10_000, 320)):
            data, cache = Path(scratch, str(count)), Path(scratch, f"cache-{count}-{side}")
            if not data.exists():
                write_images(data, count)
            check = [sys.executable, "-m", "fl_sim", "data", "--json", "--data", data]
            check += ["--image-size", side, "--cache-dir", cache]
            first, again = (measure(check, stdout=subprocess.DEVNULL) for _ in range(2))
            size = sum(file.stat().st_size for file in cache.rglob("*")) / 1e6
            print(
                f"| {count:,} | {side} | {size:,.0f} | {first.seconds:.1f} | {again.seconds:.1f} "
                f"| {first.peak_megabytes:,.0f} |"
            )


if __name__ == "__main__":
    main()

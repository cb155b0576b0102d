"""Write a manifest of the hippocampus pairs: every fourth is for testing, on three clients."""

import argparse
import csv
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds images/ and labels/")
    parser.add_argument("--pairs", type=int, help="how many of the first to take; by default, all")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    images, labels = (
        {file.name for file in (folder / kind).iterdir()} for kind in ("images", "labels")
    )
    writer = csv.writer(sys.stdout)
    writer.writerow(["path", "mask", "client", "split"])
    for number, name in enumerate(sorted(images & labels)[: arguments.pairs]):
        split = "test" if number % 4 == 3 else "train"
        writer.writerow(
            [folder / "images" / name, folder / "labels" / name, "abc"[number % 3], split]
        )


if __name__ == "__main__":
    main()

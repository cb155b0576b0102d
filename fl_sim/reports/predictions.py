"""Each test image's result in predictions.csv, and a page of cases. Both stay with the images."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from fl_sim.data.cache import ImageCache
from fl_sim.data.selections import load_selections
from fl_sim.io.files import write_text
from fl_sim.io.text import csv_text
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.plan import SERVER
from fl_sim.reports.page import Gallery, Link, picture_url, write_page
from fl_sim.utils.errors import InputError, MachineError

PREDICTIONS_CSV, MISTAKES, OVERLAYS = "predictions.csv", "mistakes.html", "overlays.html"
_KEEP_ON_SITE = "This page holds images and their file names: keep it where the images are kept."
_MAX_MISTAKES = 48
_THUMBNAIL_SIZE = 160


def write_run_cases(
    split_file: Path,
    classes: Sequence[str],
    results: Mapping[str, Predictions],
    target: str = "",
    with_page: bool = True,
) -> list[str]:
    """Write both files beside a run's split file, and return links to those that exist.

    `results` has the predictions of parties in that split. The server's are named `target`.
    """
    named = {target if name == SERVER else name: own for name, own in results.items()}
    try:
        cache = load_selections(split_file)[next(iter(results))]["test"].cache
        write_cases(split_file.parent, cache, classes, named, with_page)
    except (InputError, MachineError, FileNotFoundError) as error:
        logging.getLogger("fl_sim").warning(
            "%s and %s need the decoded images, and are left as they were: %s",
            *(PREDICTIONS_CSV, MISTAKES, error),
        )
    return links_to_cases(split_file.parent)


def write_cases(
    folder: Path,
    cache: ImageCache,
    classes: Sequence[str],
    results: Mapping[str, Predictions],
    with_page: bool = True,
) -> None:
    predictions = Predictions.joined(list(results.values()))
    owners = [name for name, own in results.items() for _ in range(own.images)]
    write_text(folder / PREDICTIONS_CSV, csv_text(_rows(predictions, owners, cache, classes)))
    if with_page:
        _write_mistakes(folder / MISTAKES, predictions, owners, cache, classes)
        overlays = predictions.task.overlays(predictions, cache, classes)
        if overlays:
            write_page(folder / OVERLAYS, "Predicted masks", [_KEEP_ON_SITE], overlays)


def links_to_cases(folder: Path) -> list[str]:
    captions = {
        PREDICTIONS_CSV: "each test image's prediction",
        MISTAKES: "the most confident mistakes",
        OVERLAYS: "the worst, typical and best masks",
    }
    return [
        Link(f"{name}: {captions[name]}", name) for name in captions if (folder / name).exists()
    ]


def _rows(
    predictions: Predictions, owners: list[str], cache: ImageCache, classes: Sequence[str]
) -> list[list[object]]:
    indices = predictions.indices.tolist()
    columns: dict[str, Sequence[object]] = {
        "client": owners,
        "path": [cache.describe(index) for index in indices],
    }
    if "group" in cache.columns:
        columns["group"] = [cache.columns["group"][index] for index in indices]
    columns |= predictions.task.evaluation_columns(predictions, classes)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _write_mistakes(
    path: Path,
    predictions: Predictions,
    owners: list[str],
    cache: ImageCache,
    classes: Sequence[str],
) -> None:
    wrong = predictions.task.mistakes(predictions, classes)
    if wrong is None:
        return
    pictures = []
    for row, mistake in wrong[:_MAX_MISTAKES]:
        index = predictions.indices[row]
        pixels = cache.pixels[index]
        picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        caption = f"{mistake}\n{owners[row]}: {cache.describe(index)}"
        picture.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        pictures.append((caption, picture_url(picture)))
    lead = [
        f"The model is wrong on {len(wrong):,} of {len(owners):,} test images. "
        "Where it is very sure, check the label too.",
        _KEEP_ON_SITE,
    ]
    gallery = Gallery("The most confident first", pictures, width=_THUMBNAIL_SIZE)
    write_page(path, "Mistakes", lead, [gallery] if pictures else [])

"""Each test image's result: predictions.csv, and mistakes.html. Both stay where the images are."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fl_sim.data.cache import ImageCache
from fl_sim.data.selections import load_selections
from fl_sim.io.files import write_text
from fl_sim.io.text import csv_text
from fl_sim.metrics.predictions import Predictions
from fl_sim.objectives.answers import confidences, named
from fl_sim.protocol.plan import SERVER
from fl_sim.reports.page import Gallery, Link, picture_address, write_page
from fl_sim.utils.errors import InputError, MachineError

PREDICTIONS_CSV, MISTAKES = "predictions.csv", "mistakes.html"
_MOST_CLASSES_LISTED = 100
_MOST_MISTAKES = 48
_SIDE = 160


def write_cases(
    split_file: Path, classes: Sequence[str], results: Mapping[str, Predictions], target: str = ""
) -> list[str]:
    """Beside the split, from the results of those in it. Returns links to the files that exist."""
    folder, whole = split_file.parent, Predictions.joined(list(results.values()))
    owners = [
        target if name == SERVER else name for name, one in results.items() for _ in one.labels
    ]
    try:
        cache = load_selections(split_file)[next(iter(results))]["test"].cache
        write_text(folder / PREDICTIONS_CSV, csv_text(_rows(whole, owners, cache, classes)))
        _write_mistakes(folder / MISTAKES, whole, owners, cache, classes)
    except (InputError, MachineError, FileNotFoundError) as error:
        logging.getLogger("fl_sim").warning(
            "%s and %s need the decoded images, and are left as they were: %s",
            *(PREDICTIONS_CSV, MISTAKES, error),
        )
    about = {
        PREDICTIONS_CSV: "each test image's prediction",
        MISTAKES: "the most confident mistakes",
    }
    return [Link(f"{name}: {about[name]}", name) for name in about if (folder / name).exists()]


def _rows(
    whole: Predictions, owners: list[str], cache: ImageCache, classes: Sequence[str]
) -> list[list[object]]:
    groups, probabilities = cache.columns.get("group"), np.exp(whole.logs).round(6)
    sureness = confidences(probabilities, whole.predicted).round(6).tolist()
    listed = classes if len(classes) <= _MOST_CLASSES_LISTED else ()
    header = ["client", "path", *["group"] * bool(groups), "label", "predicted", "confidence"]
    rows: list[list[object]] = [[*header, *(f"probability of {name}" for name in listed)]]
    for at, index in enumerate(whole.indices.tolist()):
        own = probabilities[at].tolist()
        rows.append(
            [
                *(owners[at], cache.describe(index), *([groups[index]] if groups else [])),
                *(named(whole.labels[at], classes), named(whole.predicted[at], classes)),
                sureness[at],
                *own[: len(listed)],
            ]
        )
    return rows


def _write_mistakes(
    path: Path, whole: Predictions, owners: list[str], cache: ImageCache, classes: Sequence[str]
) -> None:
    wrong, sureness = np.flatnonzero(whole.hits < 1), whole.logs.max(axis=1)
    if whole.is_multi_label:  # by the surest of its wrong answers
        margins = np.abs(whole.logits) * (whole.predicted != whole.labels)
        sureness = -np.logaddexp(0, -margins.max(axis=1))
    pictures = []
    for at in wrong[np.argsort(-sureness[wrong], kind="stable")][:_MOST_MISTAKES]:
        pixels = cache.pixels[index := whole.indices[at]]
        picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        caption = (
            f"Labelled {named(whole.labels[at], classes)}\n"
            f"Called {named(whole.predicted[at], classes)} ({100 * np.exp(sureness[at]):.0f}%)\n"
            f"{owners[at]}: {cache.describe(index)}"
        )
        picture.thumbnail((_SIDE, _SIDE))
        pictures.append((caption, picture_address(picture)))
    lead = [
        f"The model is wrong on {len(wrong):,} of {len(owners):,} test images. "
        "Where it is very sure, check the label too.",
        "This page holds images and their file names: keep it where the images are kept.",
    ]
    gallery = Gallery("The most confident first", pictures, side=_SIDE)
    write_page(path, "Mistakes", lead, [gallery] if pictures else [])

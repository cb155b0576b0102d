"""`fl-sim predict`: image files to labels."""

import logging
import os
from pathlib import Path

import torch

from fl_sim.data.decoding.grey_levels import NoPixelsError
from fl_sim.data.sources.file_search import describe_skipped, images_under
from fl_sim.export.standalone import ExportedModel
from fl_sim.models.devices import choose_device
from fl_sim.objectives.answers import confidences, named
from fl_sim.utils.errors import InputError

_BATCH = 64


def _images_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    images, skipped = images_under(Path(path))
    if not images:
        raise InputError(f"the folder {path} has no images.")
    for note in describe_skipped(skipped):
        logging.getLogger("fl_sim").warning("%s: %s", path, note.message)
    return [os.path.join(path, image.name) for image in images]


@torch.no_grad()
def predict(
    model: ExportedModel,
    paths: list[str],
    device: str,
    expert_weights: bool = False,
    probabilities: bool = False,
    skip_unreadable: bool = False,
) -> list[tuple[object, ...]]:
    """A header, and a row for each image. Unreadable images are named together, at the end."""
    experts = model._mixed_experts() if expert_weights else []
    classes = model.classes if probabilities else []
    columns = [*(f"probability of {c}" for c in classes), *(f"weight of {e}" for e in experts)]
    rows: list[tuple[object, ...]] = [("path", "label", "confidence", *columns)]
    model.to(place := choose_device(device))
    files, problems = [file for path in paths for file in _images_at(path)], []
    for start in range(0, len(files), _BATCH):
        batch, images = [], []
        for file in files[start : start + _BATCH]:
            try:
                images.append(model.preprocess(file))
                batch.append(file)
            except InputError as error:
                is_report = isinstance(error.__cause__, NoPixelsError) and file not in paths
                if is_report or skip_unreadable:
                    logging.getLogger("fl_sim").warning("skipped %s", error)
                else:
                    problems.append(str(error))
        if images and not problems:
            stacked = torch.stack(images).to(place)
            shares = model._probabilities(stacked)
            if not shares.isfinite().all():
                raise InputError("the model's outputs are not finite. Was its model.json edited?")
            labels = model._labels(shares).numpy()
            sureness = torch.from_numpy(confidences(shares.numpy(), labels))[:, None]
            weights = [model._expert_weights(stacked).cpu()] if experts else []
            numbers = torch.cat([sureness, shares[:, : len(classes)], *weights], 1).tolist()
            for file, label, own in zip(batch, labels, numbers, strict=True):
                rows.append((file, named(label, model.classes), *(round(one, 6) for one in own)))
    if problems:
        raise InputError(
            f"{len(problems)} of the {len(files)} images cannot be read:\n" + "\n".join(problems)
        )
    if len(rows) == 1:
        raise InputError("none of the files holds an image.")
    return rows

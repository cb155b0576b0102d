"""`fl-sim predict`: image files to labels."""

import logging
import os
from pathlib import Path

import torch

from fl_sim.basics.errors import InputError
from fl_sim.data.folders import describe_skipped, images_under
from fl_sim.export.standalone import ExportedModel
from fl_sim.models.devices import choose_device

_BATCH = 64


def _images_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    images, skipped = images_under(Path(path))
    if not images:
        raise InputError(f"the folder {path} has no images.")
    for note in describe_skipped(skipped):
        logging.getLogger("fl_sim").warning("%s: %s", path, note)
    return [os.path.join(path, image.name) for image in images]


@torch.no_grad()
def predict(
    model: ExportedModel,
    paths: list[str],
    device: str,
    expert_weights: bool = False,
    probabilities: bool = False,
) -> list[tuple[object, ...]]:
    """A header, and a row for each image. Unreadable images are named together, at the end."""
    experts = model._mixed_experts() if expert_weights else []
    classes = model.classes if probabilities else []
    columns = [*(f"probability of {c}" for c in classes), *(f"weight of {e}" for e in experts)]
    rows: list[tuple[object, ...]] = [("path", "label", "confidence", *columns)]
    model.to(place := choose_device(device))
    files, problems = [file for path in paths for file in _images_at(path)], []
    for start in range(0, len(files), _BATCH):
        batch, images = files[start : start + _BATCH], []
        for file in batch:
            try:
                images.append(model.preprocess(file))
            except InputError as error:
                problems.append(str(error))
        if not problems:
            stacked = torch.stack(images).to(place)
            shares = model._probabilities(stacked)
            if not shares.isfinite().all():
                raise InputError("the model's outputs are not finite. Was its model.json edited?")
            confidences = shares.gather(1, (labels := model._labels(shares))[:, None])
            weights = [model._expert_weights(stacked).cpu()] if experts else []
            numbers = torch.cat([confidences, shares[:, : len(classes)], *weights], 1).tolist()
            for file, label, own in zip(batch, labels.tolist(), numbers, strict=True):
                rows.append((file, model.classes[label], *(round(one, 6) for one in own)))
    if problems:
        raise InputError(
            f"{len(problems)} of the {len(files)} images cannot be read:\n" + "\n".join(problems)
        )
    return rows

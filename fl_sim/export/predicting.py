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
    model: ExportedModel, paths: list[str], device: str, expert_weights: bool = False
) -> list[tuple[object, ...]]:
    """A header, and a row for each image. Unreadable images are named together, at the end."""
    experts = model._mixed_experts() if expert_weights else []
    rows: list[tuple[object, ...]] = [
        ("path", "label", "confidence", *(f"weight of {name}" for name in experts))
    ]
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
            confidences, labels = model._probabilities(stacked).max(dim=1)
            if not confidences.isfinite().all():
                raise InputError("the model's outputs are not finite. Was its model.json edited?")
            weights = [model._expert_weights(stacked)] if experts else []
            numbers = torch.column_stack([confidences, *weights]).tolist()
            for file, label, own in zip(batch, labels.tolist(), numbers, strict=True):
                rows.append((file, model.classes[label], *(round(one, 6) for one in own)))
    if problems:
        raise InputError(
            f"{len(problems)} of the {len(files)} images cannot be read:\n" + "\n".join(problems)
        )
    return rows

"""`fl-sim predict`, which gives an exported model's prediction for each image file."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from fl_sim.data.decoding.decoded import NoPixelsError
from fl_sim.data.sources.file_search import describe_skipped, images_under
from fl_sim.export.standalone import ExportedModel
from fl_sim.models.devices import autocast, choose_device
from fl_sim.settings.fields import Settings, validate
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError

log = logging.getLogger("fl_sim")

_BATCH_SIZE = 64


def _images_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    images, skipped = images_under(Path(path))
    if not images:
        raise InputError(f"the folder {path} has no images.")
    for note in describe_skipped(skipped):
        log.warning("%s: %s", path, note.message)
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
    """Return a header and a row for each image. Unreadable images are named together at the end."""
    about = model.description
    settings = validate(about.settings)
    task = task_for(settings)
    experts = _mixed_experts(model, settings) if expert_weights else []
    torch_device = choose_device(device)
    model.to(torch_device)
    files = [file for path in paths for file in _images_at(path)]
    rows: list[tuple[object, ...]] = []
    problems: list[str] = []
    for start in range(0, len(files), _BATCH_SIZE):
        batch_files, images = [], []
        for file in files[start : start + _BATCH_SIZE]:
            try:
                images.append(model.preprocess(file))
                batch_files.append(file)
            except InputError as error:
                # A folder of DICOM may hold files without pixels, such as reports.
                is_not_an_image = isinstance(error.__cause__, NoPixelsError) and file not in paths
                if is_not_an_image or skip_unreadable:
                    log.warning("skipped %s", error)
                else:
                    problems.append(str(error))
        if problems or not images:
            continue
        batch = torch.stack(images).to(torch_device)
        logits = model(batch).cpu()
        if not logits.isfinite().all():
            raise InputError("the model's outputs are not finite. Was its model.json edited?")
        columns: dict[str, Any] = {"path": batch_files}
        columns |= task.prediction_columns(
            logits, about.classes, about.threshold, probabilities, about.positive_classes
        )
        if experts:
            columns |= _weight_columns(model, settings, experts, batch)
        if not rows:
            rows.append(tuple(columns))
        rows += zip(*columns.values(), strict=True)
    if problems:
        raise InputError(
            f"{len(problems)} of the {len(files)} images cannot be read:\n" + "\n".join(problems)
        )
    if not rows:
        raise InputError("none of the files holds an image.")
    return rows


def _mixed_experts(model: ExportedModel, settings: Settings) -> list[str]:
    """Name the clients whose experts an A2XP mixer weighs."""
    if getattr(model.network, "route", None) != "mixed" or settings.method != "a2xp":
        problem = "has one expert" if settings.method == "a2xp" else "is not one"
        raise InputError(f"only an A2XP mixer has weights to show, and this model {problem}.")
    if settings.method_args.get("mixing") == "random":
        raise InputError("mixing=random draws its weights anew, so it has none to show.")
    return list(model.description.clients[: settings.method_args.get("experts")])


def _weight_columns(
    model: ExportedModel, settings: Settings, experts: list[str], images: torch.Tensor
) -> dict[str, list[float]]:
    mixer: Any = model.network
    with autocast(images.device, settings.precision):
        weights = mixer.expert_weights(mixer.embed(images))
    return {
        f"weight of {expert}": [round(weight, 6) for weight in column]
        for expert, column in zip(experts, weights.float().T.tolist(), strict=True)
    }

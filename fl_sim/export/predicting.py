"""`fl-sim predict`, which gives an exported model's prediction for each image file."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fl_sim.data.decoding.decoded import NoPixelsError
from fl_sim.data.sources.file_search import describe_skipped, images_under
from fl_sim.data.sources.listing import ImageFile, on_disk
from fl_sim.data.sources.nnunet import with_channels
from fl_sim.export.mask_files import mask_paths, write_masks
from fl_sim.export.standalone import ExportedModel
from fl_sim.models.devices import autocast, choose_device
from fl_sim.settings.fields import Settings, validate
from fl_sim.tasks.registry import task_for
from fl_sim.tasks.task import Task
from fl_sim.utils.errors import InputError

log = logging.getLogger("fl_sim")

_BATCH_SIZE = 64


def _images_at(path: str) -> list[tuple[ImageFile, str]]:
    """List a file, or a folder's images, each with the name that its mask would get."""
    if not os.path.isdir(path):
        return [(on_disk(Path(path), path), os.path.basename(path))]
    images, skipped = images_under(Path(path))
    if not images:
        raise InputError(f"the folder {path} has no images.")
    for note in describe_skipped(skipped):
        log.warning("%s: %s", path, note.message)
    listed = []
    for image, stem in with_channels(images):
        name = os.path.join(os.path.dirname(image.name), stem) if stem else image.name
        listed.append((replace(image, name=os.path.join(path, image.name)), name))
    return listed


@torch.no_grad()
def predict(
    model: ExportedModel,
    paths: list[str],
    device: str,
    expert_weights: bool = False,
    probabilities: bool = False,
    skip_unreadable: bool = False,
    out: Path | None = None,
) -> list[tuple[object, ...]]:
    """Return a header and a row for each image. Unreadable images are named together at the end.

    A model that segments also writes each image's mask, in the folder `out`.
    """
    about = model.description
    settings = validate(about.settings)
    task = task_for(settings)
    _check_request(task, out, probabilities)
    experts = _mixed_experts(model, settings) if expert_weights else []
    torch_device = choose_device(device)
    model.to(torch_device)
    listed = [one for path in paths for one in _images_at(path)]
    files = [file for file, _ in listed]
    masks = mask_paths(out, {file.name: name for file, name in listed}) if out else {}
    rows: list[tuple[object, ...]] = []
    problems: list[str] = []
    for start in range(0, len(files), _BATCH_SIZE):
        batch_files, images, sizes = [], [], []
        for file in files[start : start + _BATCH_SIZE]:
            try:
                image, size = model.decode(file)
            except InputError as error:
                # A folder of DICOM may hold files without pixels, such as reports.
                has_no_pixels = isinstance(error.__cause__, NoPixelsError)
                if (has_no_pixels and file.name not in paths) or skip_unreadable:
                    log.warning("skipped %s", error)
                else:
                    problems.append(str(error))
                continue
            batch_files.append(file.name)
            images.append(image)
            sizes.append(size)
        if problems or not images:
            continue
        batch = torch.stack(images).to(torch_device)
        logits = model(batch).cpu()
        if not logits.isfinite().all():
            raise InputError("the model's outputs are not finite. Was its model.json edited?")
        columns: dict[str, Any] = {"path": batch_files}
        if masks:
            predicted = map(task.mask_from, logits, sizes)
            columns |= write_masks([masks[name] for name in batch_files], predicted, about.classes)
        else:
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


def _check_request(task: Task, out: Path | None, probabilities: bool) -> None:
    if task.predicts_masks and not out:
        raise InputError("this model predicts masks. Give a new folder for them, with --out.")
    if task.predicts_masks and probabilities:
        raise InputError("this model predicts masks. For probabilities, use `fl_sim.load`.")
    if out and not task.predicts_masks:
        raise InputError("--out is for masks. This model prints CSV: send that to a file with >.")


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

"""`fl-sim predict`, which gives an exported model's prediction for each image, bag or volume."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.decoding.decoded import NoPixelsError
from fl_sim.data.sources.examples import Example
from fl_sim.data.sources.listing import ImageFile
from fl_sim.export.inputs import find_inputs
from fl_sim.export.mask_files import mask_paths, write_mask
from fl_sim.export.standalone import ExportedModel
from fl_sim.models.devices import autocast, choose_device
from fl_sim.settings.fields import Settings, validate
from fl_sim.tasks.registry import task_for
from fl_sim.tasks.task import Columns, Task
from fl_sim.utils.errors import InputError, with_and
from fl_sim.utils.terminal import show_notes

log = logging.getLogger("fl_sim")

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Request:
    """The options of `fl-sim predict`."""

    device: str = "auto"
    expert_weights: bool = False
    image_weights: bool = False
    probabilities: bool = False
    skip_unreadable: bool = False
    out: Path | None = None


@torch.no_grad()
def predict(model: ExportedModel, paths: list[str], request: Request) -> list[tuple[object, ...]]:
    """Return a header and a row for each example. A model that segments also writes the masks."""
    about = model.description
    settings = validate(about.settings)
    task = task_for(settings)
    kind = "image" if about.examples == "bag" and not task.pools_bags else about.examples
    _check_request(request, task, has_bags=kind != "image")
    experts = _mixed_experts(model, settings) if request.expert_weights else []
    device = choose_device(request.device)
    model.to(device)
    joins_volumes = bool(about.volumes and about.volumes.per_example[1] > 1)
    inputs = find_inputs(paths, kind, by_folder=kind == "bag" or joins_volumes)
    if about.volumes and len(about.volumes.channel_names) > 1:
        show_notes(
            [f"the channels are taken for {with_and(about.volumes.channel_names)}, in order."]
        )
    masks = mask_paths(request.out, inputs) if request.out else {}
    examples = _readable(model, [file for file, _ in inputs], paths, request.skip_unreadable)
    batch_size = _BATCH_SIZE if kind == "image" and not masks else 1
    rows: list[tuple[object, ...]] = []
    for batch in iter(lambda: list(islice(examples, batch_size)), []):
        images = torch.cat([model.normalize(example.pixels) for example in batch]).to(device)
        columns: Columns = {"path": [example.name for example in batch]}
        if masks:
            columns |= _segment(model, task, images, batch[0].traits, masks[batch[0].name])
        elif kind == "image":
            columns |= _classify(model, task, model(images), request)
        else:
            columns = _classify_bag(model, task, images, batch[0], request)
        if experts:
            columns |= _weight_columns(model, settings, experts, images)
        rows = rows or [tuple(columns)]
        rows += zip(*columns.values(), strict=True)
    if not rows:
        raise InputError("none of the files holds an image.")
    return rows


def _check_request(request: Request, task: Task, has_bags: bool) -> None:
    if task.predicts_masks and not request.out:
        raise InputError("this model predicts masks. Give a new folder for them, with --out.")
    if task.predicts_masks and request.probabilities:
        raise InputError("this model predicts masks. For probabilities, use `fl_sim.load`.")
    if request.out and not task.predicts_masks:
        raise InputError("--out is for masks. This model prints CSV: send that to a file with >.")
    if request.image_weights and not (has_bags and task.pools_bags):
        raise InputError("--image-weights is for a model that classifies bags or volumes.")
    if request.expert_weights and has_bags:
        raise InputError("--expert-weights is for single images, and this model takes bags.")


def _readable(
    model: ExportedModel, files: list[ImageFile], given: list[str], may_skip: bool
) -> Iterator[Example]:
    """Yield the examples until one cannot be read, and then name all of those together."""
    problems = []
    for file in files:
        try:
            example = model.read(file)
        except InputError as error:
            # A folder of DICOM may hold files without pixels, such as reports.
            is_no_image = isinstance(error.__cause__, NoPixelsError) and file.name not in given
            if is_no_image or may_skip:
                log.warning("skipped %s", error)
            else:
                problems.append(str(error))
        else:
            if not problems:
                yield example
    if problems:
        raise InputError(
            f"{len(problems)} of the {len(files)} images cannot be read:\n" + "\n".join(problems)
        )


def _finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise InputError("the model's outputs are not finite. Was its model.json edited?")
    return logits


def _classify(model: ExportedModel, task: Task, logits: Tensor, request: Request) -> Columns:
    about = model.description
    return task.prediction_columns(
        _finite(logits.cpu()),
        about.classes,
        about.threshold,
        request.probabilities,
        about.positive_classes,
    )


def _classify_bag(
    model: ExportedModel, task: Task, images: Tensor, bag: Example, request: Request
) -> Columns:
    """Make the bag's row or, with `image_weights`, repeat that for each of its images."""
    logits, weights = model.pool(images)
    columns: Columns = {"path": [bag.name]}
    columns |= _classify(model, task, logits[None], request)
    if not request.image_weights:
        return columns
    columns = {name: values * len(images) for name, values in columns.items()}
    columns["image"] = [*bag.image_names]
    columns["weight"] = [round(weight, 6) for weight in weights.tolist()]
    return columns


def _segment(
    model: ExportedModel, task: Task, images: Tensor, traits: ImageTraits, path: Path
) -> Columns:
    maps = (logits for part in images.split(_BATCH_SIZE) for logits in _finite(model(part)))
    slices = np.array([task.mask_from(logits, traits.size[::-1]) for logits in maps])
    cells = write_mask(path, slices, traits, model.classes)
    return {name: [value] for name, value in cells.items()}


def _mixed_experts(model: ExportedModel, settings: Settings) -> list[str]:
    """Name the clients whose experts an A2XP mixer weighs."""
    if getattr(model.network, "route", None) != "mixed" or settings.method != "a2xp":
        problem = "has one expert" if settings.method == "a2xp" else "is not one"
        raise InputError(f"only an A2XP mixer has weights to show, and this model {problem}.")
    if settings.method_args.get("mixing") == "random":
        raise InputError("mixing=random draws its weights anew, so it has none to show.")
    return list(model.description.clients[: settings.method_args.get("experts")])


def _weight_columns(
    model: ExportedModel, settings: Settings, experts: list[str], images: Tensor
) -> Columns:
    mixer: Any = model.network
    with autocast(images.device, settings.precision):
        weights = mixer.expert_weights(mixer.embed(images))
    return {
        f"weight of {expert}": [round(weight, 6) for weight in column]
        for expert, column in zip(experts, weights.float().T.tolist(), strict=True)
    }

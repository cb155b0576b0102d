"""Rebuilding an exported network from its tensors, and running it on cached images."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fl_sim.aggregation.closed_form import PART
from fl_sim.data.cache import ImageCache
from fl_sim.data.preprocessing import Preprocessor
from fl_sim.data.selections import Selection
from fl_sim.data.sources.image_files import Decoding
from fl_sim.data.sources.registry import open_images
from fl_sim.io.tensors import Tensors
from fl_sim.metrics.state import Predictions, Threshold
from fl_sim.models.factory import preprocessing
from fl_sim.protocol.job import ExampleKind, Job
from fl_sim.protocol.plan import SERVER
from fl_sim.protocol.queries import ModelSpec
from fl_sim.tasks.registry import task_for
from fl_sim.training.bag_loader import loader_for
from fl_sim.training.closed_form import closed_form_names
from fl_sim.training.method import Method
from fl_sim.training.model_building import build_model, build_phases
from fl_sim.training.scoring import predictions_of
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key


def exported_network(
    method: Method, job: Job, phase: str, client: str, tensors: Tensors
) -> nn.Module:
    """Build the network that a client has in a phase, without the parts that only train."""
    network = build_model(method, job, pretrained=False)
    phases = {one.name: one for one in build_phases(method, network, job)}
    if phase not in phases:
        raise InputError(f"its phase '{phase}' is not one of {job.settings.method}'s.")
    route = phases[phase].route
    if route:
        if client not in (SERVER, *job.clients):
            raise InputError(f"its client '{client}' is not one of its clients.")
        route(client)
    method.prepare_export(network)
    if closed_form_names(network):
        delattr(network, PART)
    for name, tensor in network.state_dict().items():
        if name not in tensors or tensors[name].shape != tensor.shape:
            raise InputError(
                f"its weights lack {name} {tuple(tensor.shape)}. "
                "Were its classes, side or settings edited, or was timm changed?"
            )
        tensor.copy_(torch.from_numpy(tensors[name]))
    return network.eval()


@dataclass(frozen=True)
class Predictor:
    """Computes a network's logits, with the preprocessing and the precision that a job names."""

    network: nn.Module
    job: Job
    device: torch.device

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        return Preprocessor(preprocessing(self.job.settings, self.job.image_size), self.device)

    @torch.no_grad()
    def __call__(self, images: Selection, order: list[int] | None = None) -> np.ndarray:
        """Compute every image's kept outputs. The network is back on the CPU afterwards."""
        loader = loader_for(images, "test", self.job, self._preprocessor)
        self.network.to(self.device)
        try:
            return loader.kept_outputs(self.network, None, order)
        finally:
            self.network.cpu()


def open_for(model: ModelSpec) -> ImageCache:
    """Open the data that a model's job names, decoded as that model's own images were."""
    settings = model.job.settings
    decoding = Decoding.of(settings, model.stored_size)
    return open_images(settings.data, decoding, settings, task_for(settings))


def require_same_examples(job: Job, kind: ExampleKind) -> None:
    """Refuse a kind of example that a model cannot be meant for."""
    words = {"image": "single images", "bag": "bags of images", "volume": "volumes"}
    needs_bags = job.examples == "bag" and task_for(job.settings).pools_bags
    if (job.examples == "volume") != (kind == "volume") or (needs_bags and kind == "image"):
        hint = " Name the column that joins them with `columns`." if needs_bags else ""
        raise InputError(
            f"the model was trained on {words[job.examples]}, and the data has {words[kind]}.{hint}"
        )


def compare_examples(job: Job, images: ImageCache) -> list[str]:
    """Refuse examples that a model cannot be meant for, and warn of volumes unlike its own."""
    require_same_examples(job, images.example_kind)
    if not (job.volumes and images.volume_form):
        return []
    return job.volumes.differences(images.volume_form, "some of the data")


def predict_for(
    job: Job, model: ModelSpec, network: nn.Module, images: Selection, device: torch.device
) -> Predictions:
    """Run a model at its own threshold, with its outputs in the order of the job's classes."""
    reordered = model.job.model_copy(update={"classes": job.classes})
    logits = Predictor(network, reordered, device)(images, output_order(job, model))
    return replace(predictions_of(job, images, logits), threshold=threshold_in(job, model))


def output_order(job: Job, model: ModelSpec) -> list[int]:
    """Find each of the job's classes among a model's outputs."""
    outputs = {name_key(name): at for at, name in enumerate(model.job.classes)}
    if sorted(map(name_key, job.classes)) != sorted(outputs):
        raise InputError(
            f"a model has the classes {listing(model.job.classes)}, and is to be scored on "
            f"{listing(job.classes)}. They must be the same."
        )
    return [outputs[name_key(name)] for name in job.classes]


def threshold_in(job: Job, model: ModelSpec) -> Threshold | None:
    if not model.threshold:
        return None
    outputs, probability = model.threshold
    labels = [label for label, at in enumerate(output_order(job, model)) if at in outputs]
    return Threshold(tuple(labels), probability)

"""One split of one client's images, as batches for a model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor, nn

from fl_sim.data.preprocessing import Preprocessor, augment, to_device
from fl_sim.data.selections import Selection
from fl_sim.io.tensors import checksum, load_tensors, save_tensors
from fl_sim.models.devices import autocast
from fl_sim.models.layers import classifier
from fl_sim.models.speedups.class_token import pre_logits
from fl_sim.protocol.job import Job
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import MachineError
from fl_sim.utils.seeds import digest

_IMAGES_PER_PASS = 64
_MOST_IMAGES_PER_GPU_PASS = 256


class Batch(NamedTuple):
    """Some examples' inputs and their targets, on the model's device."""

    inputs: Tensor
    targets: Tensor


@dataclass(frozen=True)
class FeatureCache:
    """A model as a fixed function of the image, computed once, and the rest."""

    embed: Callable[[Tensor], Tensor]
    finish: Callable[[Callable[[], Tensor], Tensor], Tensor]
    """From a way to get the images, and their embeddings, to logits."""
    key: str = ""
    """Identifies `embed`. With one, embeddings are kept on disk for later rounds and runs."""
    beside: Callable[["BatchLoader"], np.ndarray] | None = None
    """More columns for each image's embedding, which its pixels do not tell."""


def weights_key(network: nn.Module, names: set[str] | None = None) -> str:
    state = {
        n: t.cpu().numpy() for n, t in network.state_dict().items() if names is None or n in names
    }
    return digest(checksum(state), repr(network))


def cache_backbone(network: nn.Module, key: str = "") -> FeatureCache:
    """For training or evaluating the classifier of a timm network alone."""
    return FeatureCache(
        embed=lambda images: pre_logits(network, images),
        finish=lambda _, features: classifier(network)(features),
        key=key,
    )


class BatchLoader:
    def __init__(
        self, selection: Selection, split: str, job: Job, preprocessor: Preprocessor
    ) -> None:
        self.job, self.split = job, split
        self.task = task_for(job.settings)
        self.device = preprocessor.device
        self._selection = selection
        self._preprocessor = preprocessor

    def __len__(self) -> int:
        return len(self._selection)

    @cached_property
    def targets(self) -> np.ndarray:
        return self.task.targets(self._selection, self.job.classes)

    def column(self, name: str) -> list[str]:
        """Each image's `domain` or `client`, as its source gives it, or ""."""
        values = self._selection.cache.columns.get(name)
        return [values[index] if values else "" for index in self._selection.indices]

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.job.settings.precision)

    def images(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        """Given a generator, they are augmented if the settings say so."""
        pixels = self._selection.cache.pixels[self._selection.indices[positions]]
        if rng is not None and self.job.settings.augment != "none":
            pixels = augment(pixels, self.job.settings.augment, rng)
        return self._preprocessor(pixels)

    def batch(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> Batch:
        return Batch(self.images(positions, rng), self.targets_at(positions))

    def targets_at(self, positions: np.ndarray) -> Tensor:
        return to_device(self.targets[positions], self.device)

    @property
    def _pass_size(self) -> int:
        """Never from free memory, since a batch's size can change the last bit of its results."""
        if self._selection.is_isolated:
            return 1
        # Without gradients, four batches take less memory than one does in training.
        fits = max(_IMAGES_PER_PASS, 4 * self.job.settings.batch_size)
        on_gpu = self.device.type == "cuda"
        return min(fits, _MOST_IMAGES_PER_GPU_PASS) if on_gpu else _IMAGES_PER_PASS

    def passes(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), self._pass_size):
            yield np.arange(start, min(start + self._pass_size, len(self)))

    def predictor(
        self,
        model: nn.Module,
        feature_cache: FeatureCache | None,
        rng: np.random.Generator | None = None,
    ) -> Callable[[np.ndarray], Tensor]:
        """A function from positions in this split to the model's logits."""
        if feature_cache is None:
            return lambda positions: model(self.images(positions, rng))
        embeddings = self.embeddings(model, feature_cache)
        if feature_cache.beside:
            embeddings = torch.cat(
                [embeddings, to_device(feature_cache.beside(self), self.device)], dim=1
            )
        return lambda positions: feature_cache.finish(
            lambda: self.images(positions, rng), embeddings[to_device(positions, self.device)]
        )

    def embeddings(self, model: nn.Module, feature_cache: FeatureCache) -> Tensor:
        if not (feature_cache.key and len(self)):
            return self._embed(model, feature_cache)
        settings = self.job.settings
        where = (self.device.type, settings.threads, torch.__version__)
        how = (*where, settings.precision, self._pass_size)
        # Arguments such as num_heads change what a network computes, and none of its tensors.
        kind = settings.model + self.job.model_code
        network = (feature_cache.key, kind, repr(settings.model_args), timm.__version__)
        images = (self._selection.fingerprint(), repr(self._preprocessor.preprocessing))
        name = digest(network, images, how)
        path = self._selection.cache.folder / "embeddings" / f"{name}.safetensors"
        with suppress(MachineError):  # missing or damaged: compute them again
            return torch.from_numpy(load_tensors(path)[0]["embeddings"]).to(self.device, copy=True)
        embeddings = self._embed(model, feature_cache)
        with suppress(MachineError):  # another run may be writing the same file
            save_tensors(path, {"embeddings": embeddings.cpu().numpy()})
        return embeddings

    @torch.no_grad()
    def _embed(self, model: nn.Module, feature_cache: FeatureCache) -> Tensor:
        model.eval()
        with self.autocast():
            if not len(self):  # a blank image gives the width
                blank = np.zeros((1, *self._selection.cache.shape[1:]), np.uint8)
                return feature_cache.embed(self._preprocessor(blank)).float()[:0]
            return torch.cat(
                [feature_cache.embed(self.images(positions)).float() for positions in self.passes()]
            )

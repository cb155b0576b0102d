"""One split of one client's images, as batches for a model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fl_sim.data.augmentation import Augmentation
from fl_sim.data.preprocessing import Preprocessor, to_device
from fl_sim.data.selections import Selection
from fl_sim.models.devices import autocast
from fl_sim.protocol.job import Job
from fl_sim.tasks.registry import task_for
from fl_sim.training.feature_cache import FeatureCache
from fl_sim.training.feature_store import FeatureStore

_IMAGES_PER_PASS = 64
_MAX_IMAGES_PER_GPU_PASS = 256


class Batch(NamedTuple):
    """Some examples' inputs and their targets, on the model's device."""

    inputs: Tensor
    targets: Tensor


class BatchLoader:
    """The loader of one split's batches. An image's position is its number within the split."""

    def __init__(
        self, selection: Selection, split: str, job: Job, preprocessor: Preprocessor
    ) -> None:
        self.job, self.split = job, split
        self.task = task_for(job.settings)
        self.device = preprocessor.device
        self.selection = selection
        self.preprocessor = preprocessor

    def __len__(self) -> int:
        return len(self.owners)

    @cached_property
    def rows(self) -> np.ndarray:
        """The number that the cache has for the image at each position."""
        return self.selection.images()[0]

    @cached_property
    def owners(self) -> np.ndarray:
        """The example that each position belongs to. They differ only where there are bags."""
        return self.selection.images()[1]

    @cached_property
    def targets(self) -> np.ndarray:
        return np.asarray(self.task.targets(self.selection, self.job.classes)[self.owners])

    def for_training(self) -> "BatchLoader":
        """Return the loader whose positions a training batch counts."""
        return self

    def pooled(self, outputs: Tensor, inputs: Tensor, are_logits: bool = True) -> Tensor:
        """Turn the outputs of a batch's images into those of its examples."""
        return outputs

    def call(self, model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Compute the logits of a batch's examples, which may be bags."""
        return self.pooled(model(inputs.flatten(0, 1) if inputs.ndim == 5 else inputs), inputs)

    def column(self, name: str) -> list[str]:
        """Return each image's `domain` or `client` as its source gives it, or else ""."""
        values = self.selection.cache.columns.get(name)
        return [values[index] if values else "" for index in self.selection.indices[self.owners]]

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.job.settings.precision)

    def images(self, positions: np.ndarray) -> Tensor:
        """Load preprocessed images, without augmentation."""
        return self.preprocessor(self._pixels(positions))

    def batch(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> Batch:
        """Load a batch. With a generator, it gets the run's augmentation too."""
        if rng is None or self.job.settings.augment == "none":
            return Batch(self.images(positions), self.targets_at(positions))
        stored = self._pixels(positions), self._stored_targets(positions)
        pixels, shifted = self._augmentation.shifted(*stored, rng)
        images = self.preprocessor.resized(pixels)
        images, targets = self._augmentation.transformed(
            images, to_device(shifted, self.device), rng
        )
        return Batch(self.preprocessor.normalized(images), targets)

    def _pixels(self, positions: np.ndarray) -> np.ndarray:
        return self.selection.cache.read(self.rows[positions])

    def _stored_targets(self, positions: np.ndarray) -> np.ndarray:
        """Read a batch's labels, or its masks at the size of the stored images."""
        cache = self.selection.cache
        if not cache.masks:
            return np.asarray(self.targets[positions])
        masks = [
            self.selection.mask(row, self.job.classes, cache.size) for row in self.rows[positions]
        ]
        return np.array(masks, np.int64).reshape(-1, *cache.size)

    @cached_property
    def _augmentation(self) -> Augmentation:
        return Augmentation(self.job.settings.augment, self.job.augment_root)

    def targets_at(self, positions: np.ndarray) -> Tensor:
        return to_device(self._stored_targets(positions), self.device)

    @property
    def pass_size(self) -> int:
        """The batch size for forward passes without gradients.

        It never depends on free memory, since a batch's size can change the last bit of results.
        """
        if self.selection.is_isolated:
            return 1
        # Without gradients, four batches take less memory than one does in training.
        fits = max(_IMAGES_PER_PASS, 4 * self.job.settings.batch_size)
        on_gpu = self.device.type == "cuda"
        return min(fits, _MAX_IMAGES_PER_GPU_PASS) if on_gpu else _IMAGES_PER_PASS

    def passes(self) -> Iterator[np.ndarray]:
        """Yield the positions of all the images in order, in batches for evaluation."""
        for start in range(0, len(self), self.pass_size):
            yield np.arange(start, min(start + self.pass_size, len(self)))

    def kept_outputs(
        self, model: nn.Module, feature_cache: FeatureCache | None, order: list[int] | None = None
    ) -> np.ndarray:
        """Run a model on all the examples, and keep what the task needs to score them.

        `order` finds each of the job's classes among the model's outputs.
        """
        predict, classes = self.predictor(model, feature_cache), self.job.classes
        kept = self.task.blank_outputs(len(self), len(classes))
        for positions in self.passes():
            with self.autocast():
                logits = predict(positions)[:, order or slice(None)]
            kept[positions] = self.task.kept_outputs(logits, self.selection, positions, classes)
        return kept

    def predictor(
        self, model: nn.Module, feature_cache: FeatureCache | None
    ) -> Callable[[np.ndarray], Tensor]:
        """Make a function from positions in this split to the model's logits."""
        finish = self._finisher(model, feature_cache)
        return lambda positions: finish(partial(self.images, positions), positions)

    def forward_with_targets(
        self, model: nn.Module, feature_cache: FeatureCache | None, rng: np.random.Generator
    ) -> Callable[[np.ndarray], tuple[Tensor, Tensor]]:
        """Make a function from positions to logits and targets, which are augmented together."""
        finish = self._finisher(model, feature_cache)

        def forward(positions: np.ndarray) -> tuple[Tensor, Tensor]:
            if self.job.settings.augment == "none":
                logits = finish(partial(self.images, positions), positions)
                return logits, self.targets_at(positions)
            images, targets = self.batch(positions, rng)
            return finish(lambda: images, positions), targets

        return forward

    def _finisher(
        self, model: nn.Module, feature_cache: FeatureCache | None
    ) -> Callable[[Callable[[], Tensor], np.ndarray], Tensor]:
        """Make a function to the logits, from one that loads images and from their positions."""
        read = self._cached_rows(model, feature_cache) if feature_cache else None
        if not (feature_cache and read):
            return lambda load_images, _: model(load_images())
        return lambda load_images, positions: feature_cache.finish(load_images, read(positions))

    def _cached_rows(
        self, model: nn.Module, feature_cache: FeatureCache
    ) -> Callable[[np.ndarray], Tensor] | None:
        """Make a function from positions to their embeddings, unless the disk has no room."""
        if feature_cache.token_bytes:
            tokens = FeatureStore(self, model, feature_cache).tokens()
            return (lambda positions: to_device(tokens(positions), self.device)) if tokens else None
        embeddings = self.embeddings(model, feature_cache)
        if feature_cache.extra_columns:
            extra = to_device(feature_cache.extra_columns(self), self.device)
            embeddings = torch.cat([embeddings, extra], dim=1)
        return lambda positions: embeddings[to_device(positions, self.device)]

    def embeddings(self, model: nn.Module, feature_cache: FeatureCache) -> Tensor:
        """Return every image's embedding, from disk if the cache has a key and they are there."""
        embeddings = FeatureStore(self, model, feature_cache).embeddings()
        return torch.from_numpy(embeddings).to(self.device, copy=True)

    def of(self, images: Selection) -> "BatchLoader":
        """Make a loader of single images, with this one's settings."""
        return BatchLoader(images, self.split, self.job, self.preprocessor)

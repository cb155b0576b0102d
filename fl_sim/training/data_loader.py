"""One split of one client's images, as batches for a model."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor, nn

from fl_sim.data.augmentation import Augmentation
from fl_sim.data.preprocessing import Preprocessor, to_device
from fl_sim.data.selections import Selection
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.models.devices import autocast
from fl_sim.protocol.job import Job
from fl_sim.tasks.registry import task_for
from fl_sim.training.feature_cache import FeatureCache
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.seeds import digest

_IMAGES_PER_PASS = 64
_MAX_IMAGES_PER_GPU_PASS = 256
_MAX_TOKEN_BYTES = 2**31  # of one split, since its tokens are in memory until they are stored
_SPARE_DISK_BYTES = 2**31  # tokens never take the room that a run needs for its checkpoints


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
        self._preprocessor = preprocessor

    def __len__(self) -> int:
        return len(self.selection)

    @cached_property
    def targets(self) -> np.ndarray:
        return self.task.targets(self.selection, self.job.classes)

    def column(self, name: str) -> list[str]:
        """Return each image's `domain` or `client` as its source gives it, or else ""."""
        values = self.selection.cache.columns.get(name)
        return [values[index] if values else "" for index in self.selection.indices]

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.job.settings.precision)

    def images(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        """Load preprocessed images. With a generator, they get the run's augmentation too."""
        if rng is None or self.job.settings.augment == "none":
            return self._preprocessor(self._pixels(positions))
        images, targets = self.batch(positions, rng)
        is_own = self.job.settings.own_augmentation
        if is_own and not torch.equal(targets, self.targets_at(positions)):
            raise InputError(f"{self.job.settings.method} cannot let `augment` change labels.")
        return images

    def batch(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> Batch:
        targets = self.targets_at(positions)
        if rng is None or self.job.settings.augment == "none":
            return Batch(self.images(positions), targets)
        pixels = self._augmentation.shifted(self._pixels(positions), rng)
        images = self._preprocessor.resized(pixels)
        images, targets = self._augmentation.transformed(images, targets, rng)
        return Batch(self._preprocessor.normalized(images), targets)

    def _pixels(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self.selection.cache.pixels[self.selection.indices[positions]])

    @cached_property
    def _augmentation(self) -> Augmentation:
        return Augmentation(self.job.settings.augment, self.job.augment_root)

    def targets_at(self, positions: np.ndarray) -> Tensor:
        return to_device(self.targets[positions], self.device)

    @property
    def _pass_size(self) -> int:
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
        for start in range(0, len(self), self._pass_size):
            yield np.arange(start, min(start + self._pass_size, len(self)))

    def predictor(
        self,
        model: nn.Module,
        feature_cache: FeatureCache | None,
        rng: np.random.Generator | None = None,
    ) -> Callable[[np.ndarray], Tensor]:
        """Make a function from positions in this split to the model's logits."""
        if feature_cache is None or feature_cache.token_bytes * len(self) > _MAX_TOKEN_BYTES:
            return lambda positions: model(self.images(positions, rng))
        if feature_cache.token_bytes:
            tokens = self._stored_embeddings(model, feature_cache)
            return lambda positions: feature_cache.finish(
                lambda: self.images(positions, rng), to_device(tokens[positions], self.device)
            )
        embeddings = self.embeddings(model, feature_cache)
        if feature_cache.extra_columns:
            extra = to_device(feature_cache.extra_columns(self), self.device)
            embeddings = torch.cat([embeddings, extra], dim=1)
        return lambda positions: feature_cache.finish(
            lambda: self.images(positions, rng), embeddings[to_device(positions, self.device)]
        )

    def embeddings(self, model: nn.Module, feature_cache: FeatureCache) -> Tensor:
        """Return every image's embedding, from disk if the cache has a key and they are there."""
        if not (feature_cache.key and len(self)):
            return self._embed(model, feature_cache).to(self.device)
        stored = self._stored_embeddings(model, feature_cache)
        return torch.from_numpy(stored).to(self.device, copy=True)

    def _stored_embeddings(self, model: nn.Module, feature_cache: FeatureCache) -> np.ndarray:
        """Map the embeddings from their file, or compute them and store them if there is room."""
        if self.selection.blocks:
            return self._from_blocks(model, feature_cache)
        path = self._embeddings_file(feature_cache.key)
        with suppress(MachineError):  # missing or damaged: compute them again
            return load_tensors(path)[0]["embeddings"]
        embeddings = self._embed(model, feature_cache).numpy()
        free_bytes = shutil.disk_usage(self.selection.cache.folder).free
        if not feature_cache.token_bytes or embeddings.nbytes + _SPARE_DISK_BYTES < free_bytes:
            with suppress(MachineError):  # another run may be writing the same file
                save_tensors(path, {"embeddings": embeddings})
        return embeddings

    def _from_blocks(self, model: nn.Module, feature_cache: FeatureCache) -> np.ndarray:
        """Gather the embeddings from those of the larger sets that hold these images."""
        selection, rows, parts = self.selection, [], []
        for block in selection.blocks:
            loader = BatchLoader(
                Selection(selection.cache, block), self.split, self.job, self._preprocessor
            )
            _, here, there = np.intersect1d(selection.indices, block, return_indices=True)
            rows.append(here)
            parts.append(loader._stored_embeddings(model, feature_cache)[there])
        return np.concatenate(parts)[np.argsort(np.concatenate(rows))]

    def _embeddings_file(self, key: str) -> Path:
        """Name the file by everything that can change a bit of the embeddings."""
        settings = self.job.settings
        machine = (self.device.type, settings.threads, torch.__version__)
        arithmetic = (*machine, settings.precision, self._pass_size)
        # Arguments such as num_heads change what a network computes, and none of its tensors.
        architecture = settings.model + self.job.model_code
        network = (key, architecture, repr(settings.model_args), timm.__version__)
        images = (self.selection.fingerprint(), repr(self._preprocessor.preprocessing))
        name = digest(network, images, arithmetic)
        return self.selection.cache.folder / "embeddings" / f"{name}.safetensors"

    @torch.no_grad()
    def _embed(self, model: nn.Module, feature_cache: FeatureCache) -> Tensor:
        """Compute every image's embedding, into one tensor in the host's memory."""
        model.eval()
        with self.autocast():
            if not len(self):  # a blank image gives the width
                blank = np.zeros((1, *self.selection.cache.shape[1:]), np.uint8)
                return feature_cache.embed(self._preprocessor(blank)).float()[:0].cpu()
            embeddings = None
            for positions in self.passes():
                part = feature_cache.embed(self.images(positions)).float().cpu()
                if embeddings is None:
                    embeddings = torch.empty(len(self), *part.shape[1:])
                embeddings[positions] = part
        assert embeddings is not None
        return embeddings

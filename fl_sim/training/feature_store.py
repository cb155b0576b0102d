"""Computing a split's cached features once, and keeping them on disk beside its images."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import timm
import torch
from torch import Tensor, nn

from fl_sim.data.selections import Selection
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.training.feature_cache import FeatureCache
from fl_sim.training.token_file import TokenFile
from fl_sim.utils.errors import MachineError
from fl_sim.utils.seeds import digest

if TYPE_CHECKING:
    from fl_sim.training.data_loader import BatchLoader

_MAX_BYTES_IN_MEMORY = 2**31

TokenReader = Callable[[np.ndarray], np.ndarray]
"""A function from positions in a split to those images' tokens."""


@dataclass(frozen=True)
class FeatureStore:
    """The features of one loader's images, from the fixed part of one model."""

    loader: "BatchLoader"
    model: nn.Module
    cache: FeatureCache

    def embeddings(self) -> np.ndarray:
        """Return a vector for each image. They are stored only if the cache has a key."""
        if not (self.cache.key and len(self.loader)):
            return self._compute_all()
        if self.loader.selection.blocks:
            return self._embeddings_from_blocks()
        with suppress(MachineError):  # missing or damaged: compute them again
            return load_tensors(self._file(".safetensors"))[0]["embeddings"]
        embeddings = self._compute_all()
        with suppress(MachineError):  # another run may be writing the same file
            save_tensors(self._file(".safetensors"), {"embeddings": embeddings})
        return embeddings

    def tokens(self) -> TokenReader | None:
        """Get every image's tokens, or return None if neither the disk nor memory has room."""
        if self.loader.selection.blocks:
            return self._tokens_from_blocks()
        file = TokenFile(self._file(".tokens"))
        size = self.cache.token_bytes * len(self.loader)
        if file.ensure(size, self._compute_passes):
            return file.read
        # Computing them in the same batches gives the bits that the file would have had.
        return self._compute_all().__getitem__ if size <= _MAX_BYTES_IN_MEMORY else None

    def _embeddings_from_blocks(self) -> np.ndarray:
        rows, parts = [], []
        for store, here, there in self._blocks():
            rows.append(here)
            parts.append(store.embeddings()[there])
        return np.concatenate(parts)[np.argsort(np.concatenate(rows))]

    def _tokens_from_blocks(self) -> TokenReader | None:
        readers, places = [], np.zeros((len(self.loader), 2), np.int64)
        for number, (store, here, there) in enumerate(self._blocks()):
            read = store.tokens()
            if not read:
                return None
            readers.append(read)
            places[here, 0], places[here, 1] = number, there
        return lambda positions: np.concatenate(
            [readers[number](np.array([row])) for number, row in places[positions]]
        )

    def _blocks(self) -> Iterator[tuple["FeatureStore", np.ndarray, np.ndarray]]:
        """Yield the store of each larger set, with its images' positions here and there."""
        selection = self.loader.selection
        for block in selection.blocks:
            loader = self.loader.of(Selection(selection.cache, block))
            _, here, there = np.intersect1d(self.loader.rows, loader.rows, return_indices=True)
            yield replace(self, loader=loader), here, there

    def _file(self, suffix: str) -> Path:
        """Name the file by everything that can change a bit of the features."""
        loader, settings = self.loader, self.loader.job.settings
        machine = (loader.device.type, settings.threads, torch.__version__)
        arithmetic = (*machine, settings.precision, loader.pass_size)
        # Arguments such as num_heads change what a network computes, and none of its tensors.
        architecture = settings.model + loader.job.model_code
        network = (self.cache.key, architecture, repr(settings.model_args), timm.__version__)
        images = (loader.selection.fingerprint(), repr(loader.preprocessor.preprocessing))
        name = digest(network, images, arithmetic)
        return loader.selection.cache.folder / "embeddings" / f"{name}{suffix}"

    def _compute_all(self) -> np.ndarray:
        if len(self.loader):
            return np.concatenate(list(self._compute_passes()))
        blank = np.zeros((1, *self.loader.selection.cache.shape[1:]), np.uint8)  # for the width
        return self._compute(self.loader.preprocessor(blank))[:0]

    def _compute_passes(self) -> Iterator[np.ndarray]:
        for positions in self.loader.passes():
            yield self._compute(self.loader.images(positions))

    @torch.no_grad()
    def _compute(self, images: Tensor) -> np.ndarray:
        self.model.eval()
        with self.loader.autocast():
            # A copy, since a class token is a view that would keep all the other tokens alive.
            return self.cache.embed(images).float().cpu().numpy().copy()

"""One split's bags, as batches for a network that takes single images."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fl_sim.data.preprocessing import Preprocessor
from fl_sim.data.selections import Selection
from fl_sim.models.bag_pooling import pool
from fl_sim.protocol.job import Job
from fl_sim.training.data_loader import Batch, BatchLoader
from fl_sim.training.feature_cache import FeatureCache
from fl_sim.utils import limits

_SAMPLED_FEATURES = 512


def loader_for(images: Selection, split: str, job: Job, preprocessor: Preprocessor) -> BatchLoader:
    kind = BatchLoader if images.cache.example_kind == "image" else BagLoader
    return kind(images, split, job, preprocessor)


class BagLoader(BatchLoader):
    """A loader whose positions number the bags. `flat` is the loader of all their images."""

    def __len__(self) -> int:
        return len(self.selection)

    @cached_property
    def owners(self) -> np.ndarray:
        return np.arange(len(self.selection))

    @cached_property
    def flat(self) -> BatchLoader:
        return self.of(self.selection)

    def for_training(self) -> BatchLoader:
        return self if self.task.pools_bags else self.flat

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.searchsorted(self.flat.owners, np.arange(len(self) + 1))

    @property
    def _has_scores(self) -> bool:
        return self.job.settings.pooling == "attention"

    def _members(self, bag: int) -> np.ndarray:
        return np.arange(self._starts[bag], self._starts[bag + 1])

    def _sampled(self, bag: int, most: int, rng: np.random.Generator) -> np.ndarray:
        members = self._members(bag)
        return (
            members if len(members) <= most else np.sort(rng.choice(members, most, replace=False))
        )

    def passes(self) -> Iterator[np.ndarray]:
        """Yield one bag at a time, so that no bag's result depends on another's."""
        return iter(np.arange(len(self))[:, None])

    def images(self, positions: np.ndarray) -> Tensor:
        (bag,) = positions
        return self.flat.images(self._members(bag))[None]

    def batch(self, positions: np.ndarray, rng: np.random.Generator | None = None) -> Batch:
        """Load images shaped (bags, images, 3, height, width). A small bag's are repeated."""
        if rng is None:
            return super().batch(positions)
        drawn = [self._sampled(bag, limits.SAMPLED_IMAGES, rng) for bag in positions]
        size = max(map(len, drawn))
        members = np.concatenate([np.resize(rng.permutation(own), size) for own in drawn])
        images = self.flat.batch(members, rng).inputs
        return Batch(images.unflatten(0, (len(positions), size)), self.targets_at(positions))

    def pooled(self, outputs: Tensor, inputs: Tensor, are_logits: bool = True) -> Tensor:
        return pool(outputs, [inputs.shape[1]] * len(inputs), are_logits and self._has_scores)

    def forward_with_targets(
        self, model: nn.Module, feature_cache: FeatureCache | None, rng: np.random.Generator
    ) -> Callable[[np.ndarray], tuple[Tensor, Tensor]]:
        by_image = self.flat.forward_with_targets(model, feature_cache, rng)
        is_cheap = feature_cache and not (feature_cache.token_bytes or feature_cache.extra_columns)
        most = _SAMPLED_FEATURES if is_cheap else limits.SAMPLED_IMAGES

        def forward(positions: np.ndarray) -> tuple[Tensor, Tensor]:
            drawn = [self._sampled(bag, most, rng) for bag in positions]
            outputs, _ = by_image(np.concatenate(drawn))
            return pool(outputs, list(map(len, drawn)), self._has_scores), self.targets_at(
                positions
            )

        return forward

    def kept_outputs(
        self, model: nn.Module, feature_cache: FeatureCache | None, order: list[int] | None = None
    ) -> np.ndarray:
        predict = self.flat.predictor(model, feature_cache)
        classes, columns = self.job.classes, order or slice(None)

        def outputs_of(bag: int) -> Iterator[Tensor]:
            members = self._members(bag)
            for start in range(0, len(members), self.pass_size):
                with self.autocast():
                    outputs = predict(members[start : start + self.pass_size])
                yield outputs

        kept = self.task.blank_outputs(len(self), len(classes))
        for bag in range(len(self)):
            if self.task.pools_bags:
                outputs = torch.cat(list(outputs_of(bag)))
                logits = pool(outputs, [len(outputs)], self._has_scores)[:, columns]
                kept[bag] = self.task.kept_outputs(logits, self.selection, np.array([bag]), classes)
            else:
                maps = (one for outputs in outputs_of(bag) for one in outputs[:, columns])
                kept[bag] = self.task.measure_example(maps, self.selection, bag, classes)
        return kept

    def embeddings(self, model: nn.Module, feature_cache: FeatureCache) -> Tensor:
        """Return the mean embedding of each bag."""
        by_image = self.flat.embeddings(model, feature_cache)
        if not (len(self) and by_image.shape[1]):
            return by_image[: len(self)]
        return pool(by_image, np.diff(self._starts).tolist(), has_scores=False)

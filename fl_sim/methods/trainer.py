"""What a method trains with: one client's training images, for one round."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.layers import DropBlock2d, DropPath, PatchDropout
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import SGD, Adam, AdamW, Optimizer

from fl_sim.data.batches import to_device
from fl_sim.methods.feed import Feed, Reuse, reuse_body
from fl_sim.methods.replay import Replayer, can_replay
from fl_sim.models.layers import classifier


class Trainer:
    """Handed to `Method.train` and `Method.personalize`; never constructed by a method."""

    def __init__(
        self,
        feed: Feed,
        client: str,
        server_round: int,
        rng: np.random.Generator,
        locked: Collection[Tensor] = (),
        reuse: Reuse | None = None,
        replayer: Replayer | None = None,
        may_skip_forward: bool = False,
    ) -> None:
        self.client = client
        self.round = server_round
        self.lr = feed.job.settings.lr
        self._feed = feed
        self._settings = feed.job.settings
        self._rng = rng
        self._locked = set(map(id, locked))
        self._reuse = reuse
        self._replayer = replayer
        self._may_skip_forward = may_skip_forward
        self._loss_sum = torch.zeros((), device=feed.device)  # read once: reading waits for a GPU
        self._images_seen = 0

    def fit(
        self,
        model: nn.Module,
        *,
        only: Collection[str] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
        penalty: Callable[[], Tensor] | None = None,
    ) -> None:
        """Minimize cross-entropy plus `penalty()`, over the parameters named in `only` or all.

        It runs for `steps` batches, or `epochs` passes, or else the run's `local-epochs`.
        """
        parameters = [
            parameter
            for name, parameter in model.named_parameters()
            if (parameter.requires_grad if only is None else name in only)
            and id(parameter) not in self._locked
        ]
        if not parameters:
            raise ValueError("nothing to train: no parameter that `only` names may change")
        reuse = self._reuse_for(model, parameters, epochs, steps)
        predict = self._feed.predictor(model, reuse, self._rng)
        step = (optimizer or self.optimizer)(parameters)
        replayer = self._replayer if not (reuse or penalty) and can_replay(model) else None

        def loss_of(images: Tensor, labels: Tensor) -> Tensor:
            return self._cross_entropy(model, lambda: model(images), labels)

        def backward(positions: np.ndarray) -> Tensor:
            labels = self._labels(positions)
            if replayer and len(positions) == self._settings.batch_size:
                images = self._feed.images(positions, self._rng)
                return replayer.backward(loss_of, (images, labels), parameters)
            loss = self._cross_entropy(model, lambda: predict(positions), labels)
            (loss if penalty is None else loss + penalty()).backward()
            return loss

        with _training_only(model, parameters):
            for positions in self._positions(epochs, steps):
                self.record_loss(backward(positions), len(positions))
                step.step()
                step.zero_grad()

    def batches(
        self, *, epochs: int | None = None, steps: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffled (images, labels) on the model's device, for a method's own loop."""
        for positions in self._positions(epochs, steps):
            yield self._feed.images(positions, self._rng), self._labels(positions)

    def loss(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        *,
        weights: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """Cross-entropy in the run's precision, with `weights` standing in for the model's own."""
        forward = model if weights is None else partial(torch.func.functional_call, model, weights)
        loss = self._cross_entropy(model, lambda: forward(images), labels)
        self.record_loss(loss, len(labels))
        return loss

    def record_loss(self, loss: Tensor, images: int) -> None:
        """Count a batch's mean loss in the run's `train_loss`, as `fit` and `loss` do."""
        self._loss_sum.add_(loss.detach(), alpha=images)
        self._images_seen += images

    def optimizer(self, parameters: Iterable[Any], *, lr: float | None = None) -> Optimizer:
        """A new optimizer of the run's kind."""
        options: dict[str, Any] = {
            "lr": self.lr if lr is None else lr,
            "weight_decay": self._settings.weight_decay,
            "fused": self._feed.device.type in ("cpu", "cuda") or None,
        }
        if self._settings.optimizer == "sgd":
            return SGD(parameters, momentum=self._settings.momentum, **options)
        return (AdamW if self._settings.optimizer == "adamw" else Adam)(parameters, **options)

    def _epochs(self, epochs: int | None) -> int:
        return self._settings.local_epochs if epochs is None else epochs

    def _positions(self, epochs: int | None, steps: int | None) -> Iterator[np.ndarray]:
        size, count = self._settings.batch_size, len(self._feed)
        passes = range(self._epochs(epochs)) if steps is None else itertools.count()
        orders = (self._rng.permutation(count) for _ in passes)
        batches = (
            order[start : start + size] for order in orders for start in range(0, count, size)
        )
        return itertools.islice(batches, steps)

    def _labels(self, positions: np.ndarray) -> Tensor:
        return to_device(self._feed.labels[positions], self._feed.device)

    def _cross_entropy(
        self, model: nn.Module, predict: Callable[[], Tensor], labels: Tensor
    ) -> Tensor:
        # One image has no batch statistics, so BatchNorm uses its running ones.
        with _fixed_statistics(model.modules() if len(labels) == 1 else ()), self._feed.autocast():
            return functional.cross_entropy(predict().float(), labels)

    def _mean_loss(self) -> float | None:
        return float(self._loss_sum) / self._images_seen if self._images_seen else None

    def _reuse_for(
        self,
        model: nn.Module,
        parameters: list[nn.Parameter],
        epochs: int | None,
        steps: int | None,
    ) -> Reuse | None:
        if self._settings.augment != "none":
            return None
        repeats = self._may_skip_forward and steps is None and self._epochs(epochs) > 1
        if self._reuse is None and repeats and _is_fixed_below_head(model, parameters):
            return reuse_body(model, lasting=False)
        return self._reuse


def _is_fixed_below_head(model: nn.Module, trained: list[nn.Parameter]) -> bool:
    if not isinstance(model, VisionTransformer | ResNet) or getattr(model, "drop_rate", False):
        return False
    random = any(
        isinstance(module, DropPath | DropBlock2d | PatchDropout)
        or (isinstance(module, nn.Dropout) and module.p)
        for module in model.modules()
    )
    return not random and set(map(id, trained)) <= set(map(id, classifier(model).parameters()))


@contextmanager
def _fixed_statistics(modules: Iterable[nn.Module]) -> Iterator[None]:
    norms = [module for module in modules if isinstance(module, _NormBase) and module.training]
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()


@contextmanager
def _training_only(model: nn.Module, trained: list[nn.Parameter]) -> Iterator[None]:
    """The rest gets no gradient, so the backward pass stops at the lowest trained layer."""
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    wanted = set(map(id, trained))
    for parameter, _ in before:
        parameter.requires_grad_(id(parameter) in wanted)
    model.train()
    try:
        with _fixed_statistics(untrained_norms(model)):
            yield
    finally:
        for parameter, required in before:
            parameter.requires_grad_(required)


def untrained_norms(model: nn.Module) -> list[nn.Module]:
    """Their running statistics must stay as fixed as their weights."""
    return [
        module
        for module in model.modules()
        if isinstance(module, _NormBase) and module.affine and not module.weight.requires_grad
    ]

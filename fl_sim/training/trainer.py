"""What a method trains with: one client's training images, for one round."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fl_sim.data.preprocessing import to_device
from fl_sim.models.layers import classifier, classifiers, has_random_layers
from fl_sim.models.speedups.replay import can_replay
from fl_sim.training.context import TrainingContext
from fl_sim.training.data_loader import Batch, FeatureCache, cache_backbone
from fl_sim.training.gradient_clipping import private_backward
from fl_sim.training.sampler import sample_batches, sample_units
from fl_sim.training.step import fixed_statistics, take_step, training_only


class Trainer:
    """Handed to `Method.train` and `Method.personalize`; never constructed by a method."""

    def __init__(self, context: TrainingContext) -> None:
        self.client = context.client
        self.round = context.round
        self.round_in_phase = context.round_in_phase
        self.lr = context.loader.job.settings.lr
        self._context = context
        self._loader = context.loader
        self._settings = context.loader.job.settings
        self._rng = context.rng
        self._locked = set(map(id, context.locked))
        self._schedule = context.schedule
        self._dp_sgd = context.dp_sgd
        self._groups: dict[int, tuple[dict[str, Any], float]] = {}  # with their full rates
        self._rate_sum = 0.0  # of the steps taken, as multiples of the full rate
        self._loss_sum = torch.zeros(
            (), device=context.loader.device
        )  # read once: reading waits for a GPU
        self._images_seen = 0

    @property
    def targets(self) -> np.ndarray:
        """The target of each of the client's training images, such as its class's number."""
        return self._loader.targets

    @property
    def lr_sum(self) -> float:
        """The sum of `lr` over the batches drawn so far, as the schedule has scaled it for each."""
        return self._rate_sum * self.lr

    @property
    def mean_loss(self) -> float | None:
        """The mean of the losses recorded so far, or None if there are none."""
        return float(self._loss_sum) / self._images_seen if self._images_seen else None

    def fit(
        self,
        model: nn.Module,
        *,
        only: Collection[str] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
        penalty: Callable[[], Tensor] | None = None,
    ) -> int:
        """Minimize the run's loss plus `penalty()`, over the parameters named in `only` or all.

        It runs for `steps` batches, or `epochs` passes, or else the run's `local-epochs`, and
        returns the number of steps that it took.
        """
        parameters = [
            parameter
            for name, parameter in model.named_parameters()
            if (parameter.requires_grad if only is None else name in only)
            and id(parameter) not in self._locked
        ]
        if not parameters:
            raise ValueError("nothing to train: no parameter that `only` names may change")
        feature_cache = self._feature_cache_for(model, parameters, epochs, steps)
        predict = self._loader.predictor(model, feature_cache, self._rng)
        mover = self._scheduled((optimizer or self.optimizer)(parameters))
        if self._dp_sgd:
            return self._fit_privately(model, parameters, predict, mover, penalty, epochs, steps)
        # A recording would keep the first client's class weights.
        plain = feature_cache or penalty or self._class_weights is not None
        replayer = self._context.replayer if not plain and can_replay(model) else None

        def loss_of(images: Tensor, labels: Tensor) -> Tensor:
            return self._loss_of(model, lambda: model(images), labels)

        def backward(positions: np.ndarray) -> Tensor:
            labels = self._loader.targets_at(positions)
            if replayer and len(positions) == self._settings.batch_size:
                images = self._loader.images(positions, self._rng)
                return replayer.backward(loss_of, (images, labels), parameters)
            loss = self._loss_of(model, lambda: predict(positions), labels)
            (loss if penalty is None else loss + penalty()).backward()
            return loss

        taken = 0
        with training_only(model, parameters):
            for positions in self._positions(epochs, steps):
                self.record_loss(take_step(mover, partial(backward, positions)), len(positions))
                taken += 1
        return taken

    def step(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Take one step down `loss`, in a method's own loop."""

        def backward() -> Tensor:
            loss.backward()
            return loss

        take_step(optimizer, backward)

    def batches(self, *, epochs: int | None = None, steps: int | None = None) -> Iterator[Batch]:
        """Shuffled (images, labels) on the model's device, for a method's own loop."""
        for positions in self._positions(epochs, steps):
            yield self._loader.batch(positions, self._rng)

    def loss(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        *,
        weights: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """The run's loss in its precision, with `weights` standing in for the model's own."""
        forward = model if weights is None else partial(torch.func.functional_call, model, weights)
        loss = self._loss_of(model, lambda: forward(images), labels)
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
            "fused": self._loader.device.type in ("cpu", "cuda") or None,
        }
        if self._settings.optimizer == "sgd":
            return self._scheduled(SGD(parameters, momentum=self._settings.momentum, **options))
        kind = AdamW if self._settings.optimizer == "adamw" else Adam
        return self._scheduled(kind(parameters, **options))

    def _fit_privately(
        self,
        model: nn.Module,
        parameters: list[nn.Parameter],
        predict: Callable[[np.ndarray], Tensor],
        mover: Optimizer,
        penalty: Callable[[], Tensor] | None,
        epochs: int | None,
        steps: int | None,
    ) -> int:
        """It records no loss, which would leave without noise."""
        assert self._dp_sgd

        def loss_of(positions: np.ndarray) -> Tensor:
            return self._loss_of(
                model, lambda: predict(positions), self._loader.targets_at(positions)
            )

        def backward(positions: np.ndarray) -> Tensor:
            noisy_backward(positions)
            if penalty:  # of the weights alone, so it needs no noise
                penalty().backward()
            return self._loss_sum

        before = self._dp_sgd.steps_taken
        with (
            training_only(model, parameters),
            private_backward(model, parameters, self._dp_sgd, loss_of) as noisy_backward,
        ):
            for positions in self._positions(epochs, steps):
                take_step(mover, partial(backward, positions))
        return self._dp_sgd.steps_taken - before

    def _scheduled(self, optimizer: Optimizer) -> Optimizer:
        for group in optimizer.param_groups if self._schedule else ():
            self._groups.setdefault(id(group), (group, group["lr"]))
        return optimizer

    @cached_property
    def _class_weights(self) -> Tensor | None:
        if self._settings.class_weights == "none":
            return None
        loader = self._loader
        weights = loader.task.class_weights(loader.targets, len(loader.job.classes))
        return None if weights is None else to_device(weights, loader.device)

    def _epochs(self, epochs: int | None) -> int:
        return self._settings.local_epochs if epochs is None else epochs

    def _positions(self, epochs: int | None, steps: int | None) -> Iterator[np.ndarray]:
        """Drawing a batch moves the schedule on, so it reaches a method's own loop too."""
        images, size, epochs = len(self._loader), self._settings.batch_size, self._epochs(epochs)
        if self._dp_sgd:
            total = steps or epochs * self._dp_sgd.steps_per_epoch
            batches = sample_units(self._dp_sgd, total)
        else:
            total = steps or epochs * math.ceil(images / size)
            batches = sample_batches(images, size, epochs, steps, self._rng)
        for step, positions in enumerate(batches):
            factor = self._schedule.factor(step, total) if self._schedule else 1
            for group, rate in self._groups.values():
                group["lr"] = factor * rate
            self._rate_sum += factor
            yield positions

    def _loss_of(self, model: nn.Module, predict: Callable[[], Tensor], labels: Tensor) -> Tensor:
        # One image has no batch statistics, so BatchNorm uses its running ones.
        with fixed_statistics(model.modules() if len(labels) == 1 else ()), self._loader.autocast():
            return self._loader.task.loss(predict().float(), labels, self._class_weights)

    def _feature_cache_for(
        self,
        model: nn.Module,
        parameters: list[nn.Parameter],
        epochs: int | None,
        steps: int | None,
    ) -> FeatureCache | None:
        if self._settings.augment != "none":  # only what pixels do not tell is still needed
            return (
                self._context.feature_cache
                if self._context.feature_cache and self._context.feature_cache.beside
                else None
            )
        repeats = self._context.may_cache_features and steps is None and self._epochs(epochs) > 1
        if (
            self._context.feature_cache is None
            and repeats
            and _is_fixed_below_head(model, parameters)
        ):
            return cache_backbone(model)
        return self._context.feature_cache


def _is_fixed_below_head(model: nn.Module, trained: list[nn.Parameter]) -> bool:
    if (
        not isinstance(model, VisionTransformer | ResNet)
        or getattr(model, "drop_rate", False)
        or len(classifiers(model)) > 1
    ):
        return False
    head = set(map(id, classifier(model).parameters()))
    return not has_random_layers(model) and set(map(id, trained)) <= head

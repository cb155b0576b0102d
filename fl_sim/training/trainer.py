"""The trainer, through which a method trains on one client's images for one round."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, SupportsFloat

import numpy as np
import torch
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn
from torch.optim import Optimizer

from fl_sim.data.preprocessing import to_device
from fl_sim.models.layers import classifier, classifiers, has_random_layers
from fl_sim.models.segmentation import SegmentationViT
from fl_sim.models.speedups.cuda_graphs import supports_cuda_graphs
from fl_sim.training.bag_loader import BagLoader
from fl_sim.training.context import TrainingContext
from fl_sim.training.data_loader import Batch
from fl_sim.training.feature_cache import FeatureCache, cache_backbone
from fl_sim.training.gradient_clipping import dp_backward
from fl_sim.training.optimizers import create_optimizer
from fl_sim.training.sampler import sample_batches, sample_units
from fl_sim.training.step import fixed_statistics, take_step, training_only


class Trainer:
    """One client's training images for one round, and the means to train on them.

    `Method.train` and `Method.personalize` receive one. A method never constructs it. Most methods
    need only `fit`. For a loop of your own, use `batches`, `optimizer`, `loss` and `step`.

    Attributes:
        client: The client's name.
        round: The round's number in the run, from 1.
        round_in_phase: The round's number in its phase, from 1.
        lr: The setting `lr`, before any schedule scales it.
        rng: The generator that draws the batches, seeded by the run, the round and the client.
    """

    def __init__(self, context: TrainingContext) -> None:
        self.client = context.client
        self.round = context.round
        self.round_in_phase = context.round_in_phase
        self.lr = context.loader.job.settings.lr
        self._context = context
        self._loader = context.loader
        self._settings = context.loader.job.settings
        self.rng = context.rng
        self._locked = set(map(id, context.locked))
        self._schedule = context.schedule
        self._dp_sgd = context.dp_sgd
        # Each scheduled parameter group and its unscaled learning rate, by the group's id.
        self._base_rates: dict[int, tuple[dict[str, Any], float]] = {}
        self._lr_factor_sum = 0.0
        # It stays on the device until the end, because reading it waits for the GPU.
        self._loss_sum = torch.zeros((), device=context.loader.device)
        self._images_seen = 0

    @property
    def targets(self) -> np.ndarray:
        """The target of each of the client's training images, such as its class's number."""
        return self._loader.targets

    @cached_property
    def class_counts(self) -> Tensor:
        """The number of the client's training images of each class, on the model's device."""
        counts = self._loader.task.class_counts(self.targets, len(self._loader.job.classes))
        return to_device(counts.astype(np.float32), self._loader.device)

    @property
    def lr_sum(self) -> float:
        """The sum of `lr` over the batches drawn so far, as the schedule has scaled it for each."""
        return self._lr_factor_sum * self.lr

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
        """Train a model in place on the client's images, by minimizing the run's loss.

        Args:
            model: The model to train, or a part of it that maps images to logits.
            only: The names of the parameters to train, as `model.named_parameters()` gives them.
                By default, all that require a gradient. Frozen tensors, and shared ones that the
                client does not send in this phase, are left out in either case.
            epochs: The number of passes over the images. By default, `local-epochs`.
            steps: The number of batches. If given, it overrides `epochs`.
            optimizer: A function from the list of trained parameters to an optimizer, which then
                follows the run's `schedule`. By default, `Trainer.optimizer`.
            penalty: A function of no arguments, whose scalar result is added to each batch's loss.
                It does not count in the reported `train_loss`.

        Returns:
            The number of optimizer steps that were taken.

        Raises:
            ValueError: If no parameter is left to train.
        """
        parameters = self._trained_parameters(model, only)
        feature_cache = self._feature_cache_for(model, parameters, epochs, steps)
        forward = self._loader.forward_with_targets(model, feature_cache, self.rng)
        make_optimizer = optimizer or self.optimizer
        scheduled = self._follow_schedule(make_optimizer(parameters))
        if self._dp_sgd:
            return self._fit_with_dp_sgd(
                model, parameters, forward, scheduled, penalty, epochs, steps
            )
        # A CUDA graph would keep the first client's class weights.
        is_eager = feature_cache or penalty or self._class_weights is not None
        is_eager = is_eager or bool(self._settings.own_augmentation)  # targets may change shape
        is_eager = is_eager or isinstance(self._loader, BagLoader)  # and so may bags
        use_graphs = not is_eager and supports_cuda_graphs(model)
        cuda_graphs = self._context.cuda_graphs if use_graphs else None

        def loss_of(images: Tensor, labels: Tensor) -> Tensor:
            return self._compute_loss(
                model, lambda: (self._loader.call(model, images), labels), len(labels)
            )

        def backward(positions: np.ndarray) -> Tensor:
            if feature_cache:
                loss = self._compute_loss(model, partial(forward, positions), len(positions))
            else:
                batch = self._loader.batch(positions, self.rng)
                if cuda_graphs and len(positions) == self._settings.batch_size:
                    return cuda_graphs.backward(loss_of, batch, parameters)
                loss = loss_of(*batch)
            objective = loss if penalty is None else loss + penalty()
            objective.backward()
            return loss

        steps_taken = 0
        with training_only(model, parameters):
            for positions in self._positions(epochs, steps):
                loss = take_step(scheduled, partial(backward, positions))
                self.record_loss(loss, len(positions))
                steps_taken += 1
        return steps_taken

    def step(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Backpropagate a loss, step the optimizer and clear its gradients, as `fit` does.

        Args:
            optimizer: The optimizer of the parameters to update.
            loss: The scalar to minimize.
        """

        def backward() -> Tensor:
            loss.backward()
            return loss

        take_step(optimizer, backward)

    def batches(self, *, epochs: int | None = None, steps: int | None = None) -> Iterator[Batch]:
        """Draw shuffled batches for a loop of your own. Each one advances the run's `schedule`.

        Args:
            epochs: The number of passes over the images. By default, `local-epochs`.
            steps: The number of batches. If given, it overrides `epochs`.

        Yields:
            Pairs of preprocessed images and their labels, on the model's device. Bags are shaped
            (bags, images, 3, height, width), which `loss` and `forward` take and a model does not.
        """
        for positions in self._positions(epochs, steps):
            yield self._loader.batch(positions, self.rng)

    def loss(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        *,
        weights: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """Compute a batch's loss, and count it in the reported `train_loss`.

        Args:
            model: The model to call.
            images: A batch's images, from `batches`.
            labels: Their labels.
            weights: Tensors by name, which stand in for the model's own in this call.

        Returns:
            The task's mean loss, with the run's precision and class weights.
        """
        forward = model if weights is None else partial(torch.func.functional_call, model, weights)
        loss = self._compute_loss(
            model, lambda: (self._loader.call(forward, images), labels), len(labels)
        )
        self.record_loss(loss, len(labels))
        return loss

    def forward(self, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """Call a model at the run's precision, and keep what its classifier reads.

        Args:
            model: Any model that `fl_sim.classifier` finds the classifier of.
            images: A batch's images.

        Returns:
            The features and the logits, as float32. Gradients flow through both.
        """
        read: list[Tensor] = []
        with (
            classifier(model).register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])),
            fixed_statistics(model.modules() if len(images) == 1 else ()),
            self._loader.autocast(),
        ):
            logits = self._loader.call(model, images)
        return self._loader.pooled(read[-1], images, are_logits=False).float(), logits.float()

    @torch.no_grad()
    def features(self, model: nn.Module) -> tuple[Tensor, Tensor]:
        """Compute the features of all the client's training images, in evaluation mode.

        Args:
            model: Any model that `fl_sim.classifier` finds the classifier of.

        Returns:
            The features, without augmentation or gradients, and the labels.
        """
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        batches = map(self._loader.images, self._loader.passes())
        features = torch.cat([self.forward(model, images)[0] for images in batches])
        for module, was_training in modes:
            module.train(was_training)
        return features, to_device(self.targets, self._loader.device)

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the task's loss on logits of your own. It is not counted in `train_loss`.

        Args:
            logits: A batch's logits.
            labels: Its labels.

        Returns:
            The mean loss, with the run's class weights.
        """
        return self._loader.task.loss(logits, labels, self._class_weights)

    def log(self, name: str, value: SupportsFloat) -> None:
        """Report a value as `train/NAME`, or from `personalize` as `eval/NAME`.

        It is averaged over its calls in a round, and then over the clients.

        Args:
            name: Up to 64 characters. A method may use 32 names.
            value: A number, or a tensor of one.
        """
        self._context.logged.add(name, value)

    def record_loss(self, loss: Tensor, images: int) -> None:
        """Count a loss of your own in the reported `train_loss`, as `fit` and `loss` do.

        Args:
            loss: A batch's mean loss.
            images: The number of images in that batch.
        """
        self._loss_sum.add_(loss.detach(), alpha=images)
        self._images_seen += images

    def optimizer(self, parameters: Iterable[Any], *, lr: float | None = None) -> Optimizer:
        """Create an optimizer from the settings `optimizer`, `momentum` and `weight-decay`.

        Args:
            parameters: Parameters or parameter groups, as PyTorch's optimizers take them.
            lr: The learning rate. By default, the run's.

        Returns:
            A new optimizer, whose learning rate follows the run's `schedule`.
        """
        rate = self.lr if lr is None else lr
        backbone, device = self._context.backbone, self._loader.device
        return self._follow_schedule(
            create_optimizer(parameters, rate, self._settings, backbone, device)
        )

    def _trained_parameters(
        self, model: nn.Module, only: Collection[str] | None
    ) -> list[nn.Parameter]:
        parameters = []
        for name, parameter in model.named_parameters():
            is_wanted = parameter.requires_grad if only is None else name in only
            if is_wanted and id(parameter) not in self._locked:
                parameters.append(parameter)
        if not parameters:
            raise ValueError("nothing to train: no parameter that `only` names may change")
        return parameters

    def _fit_with_dp_sgd(
        self,
        model: nn.Module,
        parameters: list[nn.Parameter],
        forward: Callable[[np.ndarray], tuple[Tensor, Tensor]],
        optimizer: Optimizer,
        penalty: Callable[[], Tensor] | None,
        epochs: int | None,
        steps: int | None,
    ) -> int:
        """Train by DP-SGD. No loss is recorded, since it would leave the client without noise."""
        assert self._dp_sgd

        def loss_of(positions: np.ndarray) -> Tensor:
            return self._compute_loss(model, partial(forward, positions), len(positions))

        def backward(positions: np.ndarray) -> Tensor:
            noisy_backward(positions)
            if penalty:  # it depends on the weights alone, so it needs no noise
                penalty().backward()
            return self._loss_sum

        before = self._dp_sgd.steps_taken
        with (
            training_only(model, parameters),
            dp_backward(model, parameters, self._dp_sgd, loss_of) as noisy_backward,
        ):
            for positions in self._positions(epochs, steps):
                take_step(optimizer, partial(backward, positions))
        return self._dp_sgd.steps_taken - before

    def _follow_schedule(self, optimizer: Optimizer) -> Optimizer:
        if self._schedule:
            for group in optimizer.param_groups:
                self._base_rates.setdefault(id(group), (group, group["lr"]))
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
        """Yield batches of positions, and advance the schedule, also for a method's own loop."""
        images = len(self._loader)
        size = self._settings.batch_size
        epochs = self._epochs(epochs)
        if self._dp_sgd:
            total = steps or epochs * self._dp_sgd.steps_per_epoch
            batches = sample_units(self._dp_sgd, total)
        else:
            total = steps or epochs * math.ceil(images / size)
            batches = sample_batches(images, size, epochs, steps, self.rng)
            if self._context.work < 1:
                total = math.ceil(round(self._context.work * total, 9))
                batches = itertools.islice(batches, total)
        for step, positions in enumerate(batches):
            factor = self._schedule.factor(step, total) if self._schedule else 1
            for group, rate in self._base_rates.values():
                group["lr"] = factor * rate
            self._lr_factor_sum += factor
            yield positions

    def _compute_loss(
        self, model: nn.Module, forward: Callable[[], tuple[Tensor, Tensor]], examples: int
    ) -> Tensor:
        """Compute the loss of a function that returns a batch's logits and its targets."""
        # One image has no batch statistics, so BatchNorm uses its running ones.
        fixed = model.modules() if examples == 1 else ()
        with fixed_statistics(fixed), self._loader.autocast():
            logits, targets = forward()
            if self._dp_sgd:
                return self._loader.task.separable_loss(logits.float(), targets)
            return self._loader.task.loss(logits.float(), targets, self._class_weights)

    def _feature_cache_for(
        self,
        model: nn.Module,
        parameters: list[nn.Parameter],
        epochs: int | None,
        steps: int | None,
    ) -> FeatureCache | None:
        given = self._context.feature_cache
        if self._settings.augment != "none":
            # Augmentation changes the features, so a cache is needed only for its extra columns.
            return given if given and given.extra_columns else None
        if given is not None or not self._context.may_cache_features:
            return given
        has_several_epochs = steps is None and self._epochs(epochs) > 1
        if has_several_epochs and _has_fixed_features(model, parameters):
            return cache_backbone(model)
        return None


def _has_fixed_features(model: nn.Module, trained: list[nn.Parameter]) -> bool:
    """Say whether the classifier's input for an image stays the same throughout training."""
    if not isinstance(model, VisionTransformer | ResNet) or len(classifiers(model)) > 1:
        return False
    if isinstance(model, SegmentationViT):  # all its tokens would not fit in memory
        return False
    if getattr(model, "drop_rate", False) or has_random_layers(model):
        return False
    head = set(map(id, classifier(model).parameters()))
    return set(map(id, trained)) <= head

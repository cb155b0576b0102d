"""Gradients under `epsilon`: each unit's is clipped, and their sum gets noise."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from timm.layers import LayerNorm, LayerScale
from torch import Tensor, nn

from fl_sim.models.layers import HOOKED
from fl_sim.models.lora import LoraLinear
from fl_sim.models.speedups.onednn import OneDnnLinear
from fl_sim.privacy.gaussian import add_noise
from fl_sim.training.dp_sgd import DpSgd
from fl_sim.utils.imports import import_opacus

_MOST_GRADIENT_NUMBERS = 2**27  # of all the images in one pass

MeanLoss = Callable[[np.ndarray], Tensor]
"""Of the images at some positions."""


@contextmanager
def private_backward(
    model: nn.Module, parameters: list[nn.Parameter], dp_sgd: DpSgd, loss_of: MeanLoss
) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that gives the parameters a batch's noisy gradient."""

    def backward(positions: np.ndarray) -> None:
        sums = torch.cat(clipped_sum(parameters, loss_of, positions, dp_sgd)).cpu().numpy()
        noised = add_noise(sums, dp_sgd.multiplier * dp_sgd.clip, dp_sgd.clip, dp_sgd.stream)
        mean = torch.from_numpy(noised / dp_sgd.expected_units).float().to(parameters[0].device)
        sizes = [one.numel() for one in parameters]
        for parameter, gradient in zip(parameters, mean.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

    with hooked(model):
        yield backward


@contextmanager
def hooked(model: nn.Module) -> Iterator[None]:
    """Random layers and batch statistics are off, so that no image affects another's gradient."""
    _teach_opacus()
    from opacus import GradSampleModule

    layers = [
        layer
        for layer in model.modules()
        if any(one.requires_grad for one in layer.parameters(recurse=False))
    ]
    wrapper = GradSampleModule(model.eval(), loss_reduction="sum", strict=False)
    for layer in layers:
        layer.training = True  # or Opacus's hooks do nothing
        setattr(layer, HOOKED, True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield
    finally:
        wrapper.to_standard_module()
        for layer in layers:
            delattr(layer, HOOKED)


def clipped_sum(
    parameters: list[nn.Parameter], loss_of: MeanLoss, positions: np.ndarray, dp_sgd: DpSgd
) -> list[Tensor]:
    """Sum the units' clipped gradients, flat for each parameter. A unit's is its images' mean.

    It works in float64, where no norm of float32 numbers can underflow to zero or overflow.
    """
    size = sum(one.numel() for one in parameters)
    most = max(1, min(dp_sgd.images_per_pass, _MOST_GRADIENT_NUMBERS // size))
    device = parameters[0].device
    if device.type == "mps":  # it has no float64
        device = torch.device("cpu")
    sums = [torch.zeros(one.numel(), dtype=torch.float64, device=device) for one in parameters]
    for pack in _whole_units(positions, dp_sgd.units, most):
        gradients = _by_unit(parameters, loss_of, pack, dp_sgd.units[pack], most)
        gradients = [one.to(device) for one in gradients]
        norms = torch.stack([one.double().norm(dim=1) for one in gradients]).norm(dim=0)
        finite = norms.isfinite()
        if not finite.all():  # an error would tell the server of that unit
            dp_sgd.non_finite += int((~finite).sum())
            gradients = [one.where(finite[:, None], 0) for one in gradients]
        scales = (dp_sgd.clip / norms).clamp(max=1).nan_to_num(0)
        for total, one in zip(sums, gradients, strict=True):
            total.addmv_(one.double().T, scales)
    return sums


def _whole_units(positions: np.ndarray, units: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """At most so many images at a time, unless one unit has more."""
    positions = positions[np.argsort(units[positions], kind="stable")]
    start = end = 0
    for size in np.unique(units[positions], return_counts=True)[1]:
        if end > start and end + size - start > most:
            yield positions[start:end]
            start = end
        end += size
    if end > start:
        yield positions[start:end]


def _by_unit(
    parameters: list[nn.Parameter],
    loss_of: MeanLoss,
    positions: np.ndarray,
    units: np.ndarray,
    most: int,
) -> list[Tensor]:
    """For each parameter, shaped (units, its size)."""
    sizes = np.unique(units, return_counts=True)[1].tolist()
    if len(sizes) == len(positions):
        return _by_image(parameters, loss_of, positions)
    if len(sizes) > 1:  # not by a matrix product, which would spread one unit's NaN to the others
        by_image = _by_image(parameters, loss_of, positions)
        return [torch.stack([own.mean(0) for own in one.split(sizes)]) for one in by_image]
    sums = [one.new_zeros(1, one.numel()) for one in parameters]
    for part in np.array_split(positions, math.ceil(len(positions) / most)):
        for total, one in zip(sums, _by_image(parameters, loss_of, part), strict=True):
            total += one.sum(0) / len(positions)
    return sums


def _by_image(
    parameters: list[nn.Parameter], loss_of: MeanLoss, positions: np.ndarray
) -> list[Tensor]:
    (len(positions) * loss_of(positions)).backward()
    gradients = []
    for parameter in parameters:
        if not isinstance(each := vars(parameter)["grad_sample"], Tensor):
            raise RuntimeError("a trained layer bypassed the hooks that give each image's gradient")
        gradients.append(each.flatten(1).float())
        vars(parameter)["grad_sample"] = parameter.grad = None
    return gradients


@cache
def _teach_opacus() -> None:
    """It goes by a layer's exact type."""
    import_opacus()
    from opacus.grad_sample import (
        compute_layer_norm_grad_sample,
        compute_linear_grad_sample,
        register_grad_sampler,
    )

    register_grad_sampler(OneDnnLinear)(compute_linear_grad_sample)
    register_grad_sampler(LayerNorm)(compute_layer_norm_grad_sample)
    register_grad_sampler(LayerScale)(_of_layer_scale)
    register_grad_sampler(LoraLinear)(_of_lora)


def _of_layer_scale(layer: LayerScale, inputs: list[Tensor], above: Tensor) -> dict[Tensor, Tensor]:
    return {layer.gamma: (inputs[0] * above).sum(dim=1)}


def _of_lora(layer: LoraLinear, inputs: list[Tensor], above: Tensor) -> dict[Tensor, Tensor]:
    x, (of_queries, _, of_values) = inputs[0].to(above.dtype), above.chunk(3, dim=-1)
    a, b = (one.detach().to(above.dtype) for one in (layer.lora_a, layer.lora_b))
    halves = list(enumerate((of_queries, of_values)))
    return {
        layer.lora_a: layer.scale * torch.stack([(g @ b[k]).mT @ x for k, g in halves], dim=1),
        layer.lora_b: layer.scale * torch.stack([g.mT @ (x @ a[k].T) for k, g in halves], dim=1),
    }

"""DP-SGD's gradients: each privacy unit's is clipped, and noise is added to their sum."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from timm.layers import LayerNorm, LayerScale
from torch import Tensor, nn

from fl_sim.models.layers import HAS_DP_HOOKS
from fl_sim.models.lora import LoraLinear
from fl_sim.models.speedups.onednn import OneDnnLinear
from fl_sim.privacy.gaussian import add_noise
from fl_sim.training.dp_sgd import DpSgd
from fl_sim.utils.imports import import_opacus

_MAX_GRADIENT_ELEMENTS = 2**27  # over the per-sample gradients of one microbatch

MeanLoss = Callable[[np.ndarray], Tensor]
"""A function from the positions of some images to their mean loss."""


@contextmanager
def dp_backward(
    model: nn.Module, parameters: list[nn.Parameter], dp_sgd: DpSgd, loss_of: MeanLoss
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that gives the parameters the noisy gradient of a batch."""

    def backward(positions: np.ndarray) -> None:
        sums = torch.cat(clipped_sum(parameters, loss_of, positions, dp_sgd)).cpu().numpy()
        noised = add_noise(sums, dp_sgd.multiplier * dp_sgd.clip, dp_sgd.clip, dp_sgd.stream)
        mean = torch.from_numpy(noised / dp_sgd.expected_units).float().to(parameters[0].device)
        sizes = [parameter.numel() for parameter in parameters]
        for parameter, gradient in zip(parameters, mean.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

    with per_sample_hooks(model):
        yield backward


@contextmanager
def per_sample_hooks(model: nn.Module) -> Iterator[None]:
    """Attach Opacus's hooks, which compute a gradient for each image.

    Random layers and batch statistics are off, so that no image affects another's gradient.
    """
    _register_grad_samplers()
    from opacus import GradSampleModule

    layers = [
        layer
        for layer in model.modules()
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
    ]
    wrapper = GradSampleModule(model.eval(), loss_reduction="sum", strict=False)
    for layer in layers:
        layer.training = True  # or Opacus's hooks do nothing
        setattr(layer, HAS_DP_HOOKS, True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield
    finally:
        wrapper.to_standard_module()
        for layer in layers:
            delattr(layer, HAS_DP_HOOKS)


def clipped_sum(
    parameters: list[nn.Parameter], loss_of: MeanLoss, positions: np.ndarray, dp_sgd: DpSgd
) -> list[Tensor]:
    """Sum the units' clipped gradients, and return one flat tensor for each parameter.

    A unit's gradient is the mean of its images'. The sum is taken in float64, where no norm of
    float32 numbers can underflow to zero or overflow.
    """
    size = sum(parameter.numel() for parameter in parameters)
    max_images = max(1, min(dp_sgd.images_per_pass, _MAX_GRADIENT_ELEMENTS // size))
    device = parameters[0].device
    if device.type == "mps":  # it has no float64
        device = torch.device("cpu")
    sums = [torch.zeros(p.numel(), dtype=torch.float64, device=device) for p in parameters]
    for microbatch in _microbatches(positions, dp_sgd.units, max_images):
        gradients = _per_unit_gradients(
            parameters, loss_of, microbatch, dp_sgd.units[microbatch], max_images
        )
        gradients = [grad.to(device) for grad in gradients]
        norms = torch.stack([grad.double().norm(dim=1) for grad in gradients]).norm(dim=0)
        finite = norms.isfinite()
        if not finite.all():  # an error would tell the server of that unit
            dp_sgd.non_finite += int((~finite).sum())
            gradients = [grad.where(finite[:, None], 0) for grad in gradients]
        scales = (dp_sgd.clip / norms).clamp(max=1).nan_to_num(0)
        for total, grad in zip(sums, gradients, strict=True):
            total.addmv_(grad.double().T, scales)
    return sums


def _microbatches(
    positions: np.ndarray, units: np.ndarray, max_images: int
) -> Iterator[np.ndarray]:
    """Split a batch between units, into at most `max_images` images unless one unit has more."""
    positions = positions[np.argsort(units[positions], kind="stable")]
    start = end = 0
    for size in np.unique(units[positions], return_counts=True)[1]:
        if end > start and end + size - start > max_images:
            yield positions[start:end]
            start = end
        end += size
    if end > start:
        yield positions[start:end]


def _per_unit_gradients(
    parameters: list[nn.Parameter],
    loss_of: MeanLoss,
    positions: np.ndarray,
    units: np.ndarray,
    max_images: int,
) -> list[Tensor]:
    """Return each parameter's gradients, shaped (units, its number of elements)."""
    sizes = np.unique(units, return_counts=True)[1].tolist()
    if len(sizes) == len(positions):
        return _per_image_gradients(parameters, loss_of, positions)
    if len(sizes) > 1:
        # A matrix product would spread one unit's NaN to the others.
        per_image = _per_image_gradients(parameters, loss_of, positions)
        return [torch.stack([unit.mean(0) for unit in grad.split(sizes)]) for grad in per_image]
    # A single unit may have more images than fit in one pass.
    sums = [parameter.new_zeros(1, parameter.numel()) for parameter in parameters]
    for part in np.array_split(positions, math.ceil(len(positions) / max_images)):
        for total, grad in zip(sums, _per_image_gradients(parameters, loss_of, part), strict=True):
            total += grad.sum(0) / len(positions)
    return sums


def _per_image_gradients(
    parameters: list[nn.Parameter], loss_of: MeanLoss, positions: np.ndarray
) -> list[Tensor]:
    (len(positions) * loss_of(positions)).backward()
    gradients = []
    for parameter in parameters:
        grad_sample = vars(parameter)["grad_sample"]
        if not isinstance(grad_sample, Tensor):
            raise RuntimeError("a trained layer bypassed the hooks that give each image's gradient")
        if len(grad_sample) > len(positions):  # they are the images of one bag
            grad_sample = grad_sample.unflatten(0, (len(positions), -1)).sum(dim=1)
        gradients.append(grad_sample.flatten(1).float())
        vars(parameter)["grad_sample"] = parameter.grad = None
    return gradients


@cache
def _register_grad_samplers() -> None:
    """Register timm's layers and ours with Opacus, which looks up a layer by its exact type."""
    import_opacus()
    from opacus.grad_sample import (
        compute_layer_norm_grad_sample,
        compute_linear_grad_sample,
        register_grad_sampler,
    )

    register_grad_sampler(nn.Conv2d)(_conv_grad_sample)
    register_grad_sampler(OneDnnLinear)(compute_linear_grad_sample)
    register_grad_sampler(LayerNorm)(compute_layer_norm_grad_sample)
    register_grad_sampler(LayerScale)(_layer_scale_grad_sample)
    register_grad_sampler(LoraLinear)(_lora_grad_sample)


def _conv_grad_sample(layer: nn.Conv2d, inputs: list[Tensor], backprops: Tensor) -> Any:
    """Opacus unfolds an input by its strides, and gets wrong gradients if channels are last."""
    from opacus.grad_sample import compute_conv_grad_sample

    return compute_conv_grad_sample(layer, [inputs[0].contiguous()], backprops.contiguous())


def _layer_scale_grad_sample(
    layer: LayerScale, inputs: list[Tensor], backprops: Tensor
) -> dict[Tensor, Tensor]:
    return {layer.gamma: (inputs[0] * backprops).sum(dim=1)}


def _lora_grad_sample(
    layer: LoraLinear, inputs: list[Tensor], backprops: Tensor
) -> dict[Tensor, Tensor]:
    x = inputs[0].to(backprops.dtype)
    a = layer.lora_a.detach().to(backprops.dtype)
    b = layer.lora_b.detach().to(backprops.dtype)
    query_grad, _, value_grad = backprops.chunk(3, dim=-1)
    adapted = list(enumerate((query_grad, value_grad)))
    a_grads = [(grad @ b[index]).mT @ x for index, grad in adapted]
    b_grads = [grad.mT @ (x @ a[index].T) for index, grad in adapted]
    return {
        layer.lora_a: layer.scale * torch.stack(a_grads, dim=1),
        layer.lora_b: layer.scale * torch.stack(b_grads, dim=1),
    }

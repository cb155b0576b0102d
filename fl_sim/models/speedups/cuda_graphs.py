"""CUDA graphs of a step's forward and backward passes, for the speed-up "replay".

Python takes longer to launch a ViT-S step's kernels than a fast GPU takes to run them. A graph
launches the same kernels at once, so no result depends on whether a step was replayed.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn

from fl_sim.models.segmentation import SegmentationViT

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""A function that runs the forward pass on images and labels, and returns their loss."""


def supports_cuda_graphs(model: nn.Module) -> bool:
    """Say whether a model is known to launch the same kernels for every batch of one size."""
    # A decoder's deterministic resizing has not been checked inside a graph.
    return isinstance(model, VisionTransformer | ResNet) and not isinstance(model, SegmentationViT)


class _CapturedStep:
    def __init__(
        self,
        loss: LossFunction,
        batch: tuple[Tensor, Tensor],
        parameters: list[nn.Parameter],
        pool: Any,
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._batch = batch
        # The calling program's other threads may use the GPU meanwhile.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            value = loss(*batch)
            value.backward()
        self._loss = value.detach()
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]

    def replay(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        for static, given in zip(self._batch, batch, strict=True):
            static.copy_(given)
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._loss


class CudaGraphs:
    """One model's graphs, one for each set of trained parameters.

    They share a memory pool, since they never run together.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._steps: dict[tuple[int, ...], _CapturedStep | None] = {}

    def backward(
        self, loss: LossFunction, batch: tuple[Tensor, Tensor], parameters: list[nn.Parameter]
    ) -> Tensor:
        """Run the forward and backward passes of a full batch, and return its loss.

        A graph is for one shape, so the caller takes a short last batch without this.
        """
        key = tuple(map(id, parameters))
        if key not in self._steps:
            self._steps[key] = None  # the first step runs eagerly, to set up CUDA's libraries
        elif self._steps[key] is None and _has_room():
            self._steps[key] = _CapturedStep(loss, batch, parameters, self._pool)
        step = self._steps[key]
        if step:
            return step.replay(batch)
        value = loss(*batch)
        value.backward()
        return value.detach()


def _has_room() -> bool:
    """Say whether the GPU has memory for a graph, and as much again for a short last batch."""
    return torch.cuda.mem_get_info()[0] > 2 * torch.cuda.memory_reserved()

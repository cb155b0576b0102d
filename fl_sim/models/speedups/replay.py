"""A step's forward and backward passes as one CUDA graph.

Python takes longer to launch a ViT-S step's kernels than a fast GPU takes to run them. A graph
launches the same kernels at once, so no result depends on whether a step was replayed.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]
"""From images and labels."""


def can_replay(model: nn.Module) -> bool:
    """Whether its kernels are known to be the same for every batch of one size."""
    return isinstance(model, VisionTransformer | ResNet)


class _Recording:
    def __init__(
        self, loss: Loss, batch: tuple[Tensor, Tensor], parameters: list[nn.Parameter], pool: Any
    ) -> None:
        self._graph, self._batch = torch.cuda.CUDAGraph(), batch
        # A host program's other threads may use the GPU meanwhile.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            value = loss(*batch)
            value.backward()
        self._loss = value.detach()
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]

    def replay(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        for recorded, given in zip(self._batch, batch, strict=True):
            recorded.copy_(given)
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._loss


class Replayer:
    """One workbench's recordings. They share their memory, since they never run together."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: dict[tuple[int, ...], _Recording | None] = {}

    def backward(
        self, loss: Loss, batch: tuple[Tensor, Tensor], parameters: list[nn.Parameter]
    ) -> Tensor:
        """Give the parameters their gradients, and return the loss."""
        key = tuple(map(id, parameters))
        if key not in self._recordings:
            self._recordings[key] = None  # the first step runs plainly, to set up CUDA's libraries
        elif self._recordings[key] is None and _has_room():
            self._recordings[key] = _Recording(loss, batch, parameters, self._pool)
        if recording := self._recordings[key]:
            return recording.replay(batch)
        (value := loss(*batch)).backward()
        return value.detach()


def _has_room() -> bool:
    """A recording keeps a step's memory, and an epoch's short last batch needs as much again."""
    return torch.cuda.mem_get_info()[0] > 2 * torch.cuda.memory_reserved()

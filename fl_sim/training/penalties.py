"""Terms that methods add to the loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def proximal(pulled: nn.Module, anchor: nn.Module, strength: float) -> Callable[[], Tensor]:
    """strength/2 times the squared distance from `anchor`'s parameters, as they are now."""
    pairs = [(v, anchor.get_parameter(n).detach().clone()) for n, v in pulled.named_parameters()]
    return lambda: strength / 2 * torch.stack([(v - w).square().sum() for v, w in pairs]).sum()

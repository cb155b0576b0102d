"""Terms that methods add to the loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def proximal(model: nn.Module, anchor: nn.Module, strength: float) -> Callable[[], Tensor]:
    """Make the penalty strength/2 ||model - anchor||², from a copy of the anchor's values."""
    pairs = [
        (parameter, anchor.get_parameter(name).detach().clone())
        for name, parameter in model.named_parameters()
    ]

    def penalty() -> Tensor:
        distances = [(parameter - fixed).square().sum() for parameter, fixed in pairs]
        return strength / 2 * torch.stack(distances).sum()

    return penalty

"""The optimizer step that every method takes, and the modes that a model is in for it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from fl_sim.models.layers import RUNNING_NORMS


def take_step(optimizer: Optimizer, backward: Callable[[], Tensor]) -> Tensor:
    """Take one step and return the loss. `backward` computes the gradients and that loss."""
    loss = backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


@contextmanager
def fixed_statistics(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep the normalization layers among `modules` from updating their running statistics."""
    norms = [module for module in modules if isinstance(module, RUNNING_NORMS) and module.training]
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()


@contextmanager
def training_only(model: nn.Module, trained: list[nn.Parameter]) -> Iterator[None]:
    """Train only these parameters, so that the backward pass stops at the lowest of them."""
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    wanted = set(map(id, trained))
    for parameter, _ in before:
        parameter.requires_grad_(id(parameter) in wanted)
    model.train()
    try:
        with fixed_statistics(untrained_norms(model)):
            yield
    finally:
        for parameter, required in before:
            parameter.requires_grad_(required)


def untrained_norms(model: nn.Module) -> list[nn.Module]:
    """List the frozen normalization layers, whose running statistics must stay fixed too."""
    return [
        module
        for module in model.modules()
        if isinstance(module, RUNNING_NORMS) and module.affine and not module.weight.requires_grad
    ]

"""Undoing what a method did to a model, beyond the values of its stored tensors."""

from copy import copy
from typing import Any

import torch
from torch import nn


class Snapshot:
    """A record of a model's layers, hooks, attributes and non-persistent buffers.

    A copy of the model would not do: a hook that closes over a layer would keep the original's.
    """

    def __init__(self, model: nn.Module) -> None:
        self._attributes = [(module, dict(vars(module))) for module in model.modules()]
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        self._containers: list[tuple[Any, Any]] = [
            (value, copy(value)) for value in values if isinstance(value, dict | list | set)
        ]
        self._parameters = [
            (parameter, parameter.data, parameter.requires_grad) for parameter in model.parameters()
        ]
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        self._unsaved = [
            (tensor, tensor.clone())
            for tensor in (*model.buffers(), *values)
            if isinstance(tensor, torch.Tensor) and id(tensor) not in stored
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in self._containers:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        for parameter, storage, trainable in self._parameters:
            parameter.data = storage
            parameter.requires_grad_(trainable)
        for tensor, values in self._unsaved:
            tensor.copy_(values)

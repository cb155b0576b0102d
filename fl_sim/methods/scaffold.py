from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.settings.fields import Settings
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.trainer import Trainer
from fl_sim.utils.errors import InputError


@dataclass(frozen=True)
class Scaffold(Method):
    """SGD along g - c_i + c, where control variates undo the drift (Karimireddy et al., 2020)."""

    allowed_speedups = SPEEDUPS

    default_settings: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.05}

    def build(self, model: nn.Module) -> nn.Module:
        for name in sorted(self.statistic_names(model)):
            model.register_buffer(name, torch.zeros_like(_flat(model).detach()))
        return model

    def private(self, model: nn.Module) -> set[str]:
        return {"own_control"}

    def statistic_names(self, model: nn.Module) -> set[str]:
        return {"control", "own_control"}

    def statistics_rule(self) -> Aggregator:
        return _OverAllClients()

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        c, c_i = model.get_buffer("control"), model.get_buffer("own_control")
        received, correction = _flat(model).detach(), c - c_i
        trainer.fit(model, penalty=lambda: _flat(model) @ correction)
        change = (received - _flat(model).detach()) / trainer.lr_sum - c
        c_i += change
        c += change

    def check_settings(self, settings: Settings) -> None:
        if settings.optimizer != "sgd" or settings.momentum:
            raise InputError(
                "scaffold reads the mean gradient off plain SGD's steps, "
                "so it needs optimizer = sgd and momentum = 0."
            )

    def prepare_export(self, model: nn.Module) -> None:
        del model.control, model.own_control


@dataclass(frozen=True)
class _OverAllClients(Aggregator):
    """c gains the sum of the changes over the number of all clients, sampled or not."""

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        c = shared["control"]
        changes = sum(upload.tensors["control"] - c for upload in uploads)
        return state, {"control": c + changes / uploads.population}


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([parameter.flatten() for parameter in model.parameters()])

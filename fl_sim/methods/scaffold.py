"""SCAFFOLD, which is also the example to copy for a method that exchanges more than weights.

It uses only the public interface. Copy it to `mine.py`, and run `--method mine:Scaffold`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fl_sim import Aggregator, InputError, Method, Trainer


@dataclass(frozen=True)
class Scaffold(Method):
    """SCAFFOLD (Karimireddy et al., 2020): control variates correct each client's drift.

    A client steps along g - c_i + c, where g is its batch's gradient, c_i estimates its mean
    gradient, and c estimates the federation's. The weights and c are shared, and c_i is private.
    """

    # The network's `forward` is unchanged, so every speed-up is safe.
    allowed_speedups = ("features", "layers", "replay")

    # These apply to the settings that the user leaves out.
    default_settings: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.05}

    def check_settings(self, settings: Any) -> None:
        """Refuse, before anything is trained, the settings for which `train` would be wrong."""
        if settings.optimizer != "sgd" or settings.momentum:
            raise InputError(
                "scaffold estimates the mean gradient from the steps of plain SGD, "
                "so it needs optimizer = sgd and momentum = 0."
            )

    def build(self, model: nn.Module) -> nn.Module:
        """Add c and c_i as buffers. A method has no state, so what must last goes in the model."""
        weights = flat_parameters(model).detach()
        model.register_buffer("control", torch.zeros_like(weights))
        model.register_buffer("own_control", torch.zeros_like(weights))
        return model

    def private(self, model: nn.Module) -> set[str]:
        """Keep c_i on the client. Every other tensor, c included, is shared."""
        return {"own_control"}

    def statistic_names(self, model: nn.Module) -> set[str]:
        """Say that these are not weights, so that the run's aggregator leaves them alone."""
        return {"control", "own_control"}

    def statistics_rule(self) -> Aggregator:
        """Choose the aggregator for the one statistic that is shared, c."""
        return ControlUpdate()

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        """Take the corrected steps, and then update the control variates in place."""
        c = model.get_buffer("control")
        c_i = model.get_buffer("own_control")
        received = flat_parameters(model).detach()

        # This penalty is linear in the weights, so it adds c - c_i to every gradient.
        correction = c - c_i
        trainer.fit(model, penalty=lambda: flat_parameters(model) @ correction)

        # Under plain SGD, the distance moved over the sum of the rates is the mean of g - c_i + c.
        mean_step = (received - flat_parameters(model).detach()) / trainer.lr_sum
        change = mean_step - c
        c_i += change  # saved on the client for its next round
        c += change  # uploaded, so that the server can recover the change

    def prepare_export(self, model: nn.Module) -> None:
        """Drop the buffers, which prediction does not need."""
        del model.control, model.own_control


@dataclass(frozen=True)
class ControlUpdate(Aggregator):
    """The server's half of SCAFFOLD, which keeps c equal to the mean of all the clients' c_i."""

    def update(self, state: Any, shared: Any, uploads: Any) -> tuple[Any, Any]:
        """Add the sum of the clients' changes, divided by the number of clients, sampled or not."""
        c = shared["control"]
        changes = sum(upload.tensors["control"] - c for upload in uploads)
        return state, {"control": c + changes / uploads.population}


def flat_parameters(model: nn.Module) -> Tensor:
    """Join all the parameters into one vector, through which gradients flow."""
    return torch.cat([parameter.flatten() for parameter in model.parameters()])

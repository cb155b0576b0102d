"""Creating the optimizer that the settings describe."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from fl_sim.settings.fields import Settings


def create_optimizer(
    parameters: Iterable[Any],
    lr: float,
    settings: Settings,
    backbone: Collection[Tensor],
    device: torch.device,
) -> Optimizer:
    """Take parameters or their groups. Those in `backbone` get `backbone-lr`, if it is set."""
    options: dict[str, Any] = {
        "lr": lr,
        "weight_decay": settings.weight_decay,
        "fused": device.type in ("cpu", "cuda") or None,
    }
    if settings.backbone_lr:
        parameters = _with_own_rate(parameters, backbone, settings.backbone_lr)
    if settings.optimizer == "sgd":
        return SGD(parameters, momentum=settings.momentum, **options)
    kind = AdamW if settings.optimizer == "adamw" else Adam
    return kind(parameters, **options)


def _with_own_rate(
    parameters: Iterable[Any], special: Collection[Tensor], lr: float
) -> list[dict[str, Any]]:
    """Regroup an optimizer's parameters, so that some of them get another learning rate."""
    given = list(parameters)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    special_ids = set(map(id, special))
    regrouped = []
    for group in groups:
        members = (
            [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        )
        regrouped.append(group | {"params": [one for one in members if id(one) not in special_ids]})
        own = [one for one in members if id(one) in special_ids]
        regrouped.append(group | {"params": own, "lr": lr})
    return [group for group in regrouped if group["params"]]

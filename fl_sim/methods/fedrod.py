"""FedRoD, which trains a generic model and a personal correction to its logits."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fl_sim import Evaluator, InputError, Method, Trainer, classifier


@dataclass(frozen=True)
class FedRoD(Method):
    """FedRoD (Chen and Chao, 2022): a client predicts by h(z) + p(z), for the features z.

    The body and the head h are shared, and train on the balanced softmax. The head p is private.
    """

    allowed_speedups = ("layers",)

    def check_settings(self, settings: Any) -> None:
        if settings.task == "multi-label":
            raise InputError("fedrod's balanced softmax needs one class for each image.")
        if settings.class_weights != "none":
            raise InputError("fedrod balances the classes itself. Set `class-weights` to none.")

    def build(self, model: nn.Module) -> nn.Module:
        if not isinstance(classifier(model), nn.Linear):
            raise InputError("it needs a network whose classifier is one linear layer.")
        model.own_head = deepcopy(classifier(model))
        return model

    def private(self, model: nn.Module) -> set[str]:
        return {name for name in model.state_dict() if name.startswith("own_head.")}

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        own_head = model.get_submodule("own_head")
        log_counts = trainer.class_counts.clamp(min=1e-12).log()
        optimizer = trainer.optimizer(one for one in model.parameters() if one.requires_grad)
        for images, labels in trainer.batches():
            features, logits = trainer.forward(model, images)
            generic = trainer.criterion(logits + log_counts, labels)
            personal = trainer.criterion(logits.detach() + own_head(features.detach()), labels)
            # No parameter is in both losses, so one step does the work of two.
            trainer.step(optimizer, generic + personal)
            trainer.record_loss(personal, len(labels))

    def evaluate(self, model: nn.Module, evaluator: Evaluator) -> None:
        evaluator.log("generic_accuracy", evaluator.score(model))

    @torch.no_grad()
    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        """Add p to h, since the sum of two linear heads is one."""
        for name, parameter in classifier(model).named_parameters():
            parameter.add_(model.get_parameter(f"own_head.{name}"))

    def prepare_export(self, model: nn.Module) -> None:
        del model.own_head

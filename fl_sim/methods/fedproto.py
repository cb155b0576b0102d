"""FedProto, in which clients exchange each class's mean feature, and no weights."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from fl_sim import Aggregator, Evaluator, InputError, Method, Trainer, classifier

_STATISTICS = {"prototypes", "prototype_counts"}


@dataclass(frozen=True)
class FedProto(Method):
    """FedProto (Tan et al., 2022): the loss pulls each feature toward its class's prototype.

    Every weight is private. The prototypes, and the numbers of images behind them, are shared.
    """

    pull: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    """The strength of the penalty, which is the paper's lambda."""
    predict: Literal["head", "prototype"] = "head"
    """Whether a client predicts by its own head or, as in the paper, by the nearest prototype."""

    allowed_speedups = ("layers",)
    sends_class_statistics = True

    def check_settings(self, settings: Any) -> None:
        if settings.task == "multi-label":
            raise InputError("fedproto's prototypes need one class for each image.")

    def build(self, model: nn.Module) -> nn.Module:
        head = classifier(model)
        if not isinstance(head, nn.Linear) or head.bias is None:
            raise InputError("it needs a network whose classifier is one linear layer with a bias.")
        model.register_buffer("prototypes", torch.zeros_like(head.weight))
        model.register_buffer("prototype_counts", torch.zeros_like(head.bias))
        return model

    def private(self, model: nn.Module) -> set[str]:
        return set(model.state_dict()) - _STATISTICS

    def statistic_names(self, model: nn.Module) -> set[str]:
        return _STATISTICS

    def statistics_rule(self) -> Aggregator:
        return MeanByClass()

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        prototypes, counts = model.get_buffer("prototypes"), model.get_buffer("prototype_counts")
        optimizer = trainer.optimizer(model.parameters())
        for images, labels in trainer.batches():
            if labels.is_floating_point():
                raise InputError("fedproto cannot let `augment` mix labels.")
            features, logits = trainer.forward(model, images)
            loss = trainer.criterion(logits, labels)
            is_known = counts[labels, None] > 0
            distance = (is_known * (features - prototypes[labels]).square()).mean()
            trainer.step(optimizer, loss + self.pull * distance)
            trainer.record_loss(loss, len(labels))
            # Before there are prototypes there is no distance, and a NaN is not logged.
            trainer.log("prototype_distance", distance.where(counts.any(), torch.nan))

        features, labels = trainer.features(model)
        members = nn.functional.one_hot(labels, len(counts)).float()
        counts.copy_(trainer.class_counts)
        prototypes.copy_(members.T @ features / counts.clamp(min=1)[:, None])

    def evaluate(self, model: nn.Module, evaluator: Evaluator) -> None:
        _predict_by_nearest_prototype(model)
        evaluator.log("prototype_accuracy", evaluator.score(model))

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        if self.predict == "prototype":
            _predict_by_nearest_prototype(model)

    def prepare_export(self, model: nn.Module) -> None:
        del model.prototypes, model.prototype_counts


def _predict_by_nearest_prototype(model: nn.Module) -> None:
    """Make each logit minus the mean squared distance, but for a term that all classes share."""
    prototypes, counts = model.get_buffer("prototypes"), model.get_buffer("prototype_counts")
    bias = torch.where(counts > 0, -prototypes.square().mean(dim=1), -1e4)
    classifier(model).load_state_dict(
        {"weight": 2 * prototypes / prototypes.shape[1], "bias": bias}
    )


@dataclass(frozen=True)
class MeanByClass(Aggregator):
    """The server's half of FedProto. A class that nobody in a round has keeps its prototype."""

    def update(self, state: Any, shared: Any, uploads: Any) -> tuple[Any, Any]:
        sums, counts = np.zeros(shared["prototypes"].shape), np.zeros(len(shared["prototypes"]))
        for upload in uploads:
            own_counts = upload.tensors["prototype_counts"]
            sums += own_counts[:, None] * upload.tensors["prototypes"]
            counts += own_counts
        is_sent = counts > 0
        means = sums / counts.clip(1)[:, None]
        return state, {
            "prototypes": np.where(is_sent[:, None], means, shared["prototypes"]),
            "prototype_counts": np.where(is_sent, counts, shared["prototype_counts"]),
        }

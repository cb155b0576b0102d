"""FedALA, in which a client learns how much of the averaged head to take."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fl_sim import Evaluator, InputError, Method, Trainer, classifier

_BATCH_SIZE = 32
# The first adaptation ends when this many passes' losses have a small standard deviation.
_SETTLED_PASSES, _SETTLED_DEVIATION, _MAX_PASSES = 10, 0.1, 100


@dataclass(frozen=True)
class FedALA(Method):
    """FedALA (Zhang et al., 2023): a client starts from the head L + W (G - L), number by number.

    The whole model is shared, and G is its head. The client's last head L and W are private.
    """

    eta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """The learning rate of W."""
    share: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The share of a client's training images on which W is learned."""

    allowed_speedups = ("layers", "replay")
    multi_label = True

    def build(self, model: nn.Module) -> nn.Module:
        head = classifier(model)
        if not isinstance(head, nn.Linear) or head.bias is None:
            raise InputError("it needs a network whose classifier is one linear layer with a bias.")
        model.register_buffer("last_head", _head(model))
        model.register_buffer("head_mix", torch.ones_like(_head(model)))
        model.register_buffer("rounds_trained", torch.zeros(()))
        return model

    def private(self, model: nn.Module) -> set[str]:
        return {"last_head", "head_mix", "rounds_trained"}

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        self.personalize(model, trainer)
        trainer.fit(model)
        model.get_buffer("last_head").copy_(_head(model))
        model.get_buffer("rounds_trained").add_(1)

    def evaluate(self, model: nn.Module, evaluator: Evaluator) -> None:
        evaluator.log("generic_accuracy", evaluator.score(model))

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        """Learn W on the frozen body, and put the mixed head in the model."""
        rounds = int(model.get_buffer("rounds_trained"))
        if not rounds:  # the client has no head of its own yet
            return
        last, mix = model.get_buffer("last_head"), model.get_buffer("head_mix")
        difference = _head(model) - last
        features, labels = trainer.features(model)
        drawn = trainer.rng.permutation(len(labels))[: max(1, round(self.share * len(labels)))]
        batches = torch.from_numpy(drawn).to(labels.device).split(_BATCH_SIZE)
        losses: list[float] = []
        for _ in range(_MAX_PASSES if rounds == 1 else 1):
            for batch in batches:
                head = (last + mix * difference).requires_grad_()
                logits = nn.functional.linear(features[batch], head[:, :-1], head[:, -1])
                loss = trainer.criterion(logits, labels[batch])
                (gradient,) = torch.autograd.grad(loss, head)
                mix.sub_(gradient * difference, alpha=self.eta).clamp_(0, 1)
            losses.append(loss.item())
            recent = losses[-_SETTLED_PASSES:]
            if len(losses) > _SETTLED_PASSES and np.std(recent) < _SETTLED_DEVIATION:
                break
        mixed = last + mix * difference
        classifier(model).load_state_dict({"weight": mixed[:, :-1], "bias": mixed[:, -1]})

    def prepare_export(self, model: nn.Module) -> None:
        del model.last_head, model.head_mix, model.rounds_trained


def _head(model: nn.Module) -> Tensor:
    """Copy the classifier's weights, with its bias as a last column."""
    head = classifier(model).state_dict()
    return torch.column_stack([head["weight"], head["bias"]])

"""A researcher's own samplers, aggregators, augmentations and methods."""

from dataclasses import dataclass

import numpy as np
import torch

import fl_sim


@dataclass(frozen=True)
class Same(fl_sim.ClientSampler):
    pass


@dataclass(frozen=True)
class Flaky(fl_sim.ClientSampler):
    """c00 always drops out, others at a rate, and c01 does a third of its work."""

    rate: float = 0.0

    def drops_out(self, round, client, rng):
        return client == "c00" or rng.random() < self.rate

    def work(self, round, client, rng):
        return 1 / 3 if client == "c01" else 1


@dataclass(frozen=True)
class Wrong(fl_sim.ClientSampler):
    names: str = "c00"
    share: float = 1

    def select(self, round, clients, count, rng):
        return self.names.split("+")

    def work(self, round, client, rng):
        return self.share


@dataclass(frozen=True)
class Counting(fl_sim.Method):
    """It logs its steps and its classes, and tries to tune its model on the test images."""

    def train(self, model, trainer):
        trainer.log("steps", trainer.fit(model))
        for count in trainer.class_counts.tolist():
            trainer.log("images per class", count)

    def evaluate(self, model, evaluator):
        evaluator.log("accuracy", evaluator.score(model))
        evaluator.log("images", sum(len(labels) for _, labels in evaluator.batches()))
        with torch.no_grad():
            fl_sim.classifier(model).weight.zero_()


@dataclass(frozen=True)
class OwnHeads(fl_sim.Aggregator):
    """It gives each client its own head back, and so equals keeping the head private."""

    fault: str = ""

    def for_clients(self, state, shared, uploads):
        for upload in uploads:
            head = {name: upload.tensors[name] for name in ("head.weight", "head.bias")}
            faults = {"shape": np.zeros(9), "nan": head["head.bias"] * np.nan}
            if self.fault in faults:
                head["head.bias"] = faults[self.fault]
            yield ("nobody" if self.fault == "name" else upload.client), head


def mirror_at_random(images, targets):
    is_mirrored = torch.rand(len(images), 1, 1, 1) < 0.5
    return torch.where(is_mirrored, images.flip(3), images), targets


def everything_is_class_one(images, targets):
    assert images.shape[1] == 3 and 0 <= images.min() <= images.max() <= 1
    return images, torch.ones_like(targets)


def images_only(images, targets):
    return images


@dataclass(frozen=True)
class Absent(fl_sim.ClientSampler):
    answer: float = 1

    def drops_out(self, round, client, rng):
        return self.answer


def soft_labels(images, targets):
    return images, torch.nn.functional.one_hot(targets, 3).float()

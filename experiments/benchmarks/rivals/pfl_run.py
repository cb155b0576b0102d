"""FedAvg in pfl-research, in one process on all cores: python pfl_run.py FOLDER

pfl's own evaluation also scores each trained client twice on its training images. That is more
work than the others do, so it is off, and a callback evaluates instead.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from task import Task
from torch import Tensor, nn
from torch.nn import functional


class Classifier(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.network = task, task.new_model()

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        self.train()
        return functional.cross_entropy(self.task.logits(self.network, images), labels.long())

    def metrics(self, images: Tensor, labels: Tensor) -> None:
        raise NotImplementedError("pfl requires this method, and only its evaluation calls it")


class Shuffled(Dataset):
    def iter(self, batch_size: int) -> Iterator[list[Tensor]]:
        for batch in torch.randperm(len(self)).split(batch_size):
            yield [part[batch] for part in self.raw_data]


class TrainingOnly(FederatedAveraging):
    def simulate_one_user(self, model: Any, user_dataset: Any, central_context: Any) -> Any:
        context = replace(central_context, do_evaluation=False)
        return super().simulate_one_user(model, user_dataset, context)


class EvaluateEveryone(TrainingProcessCallback):
    def __init__(self, task: Task) -> None:
        self._task = task

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        task, network = self._task, model.pytorch_model.network
        scores = [task.evaluate(network, client) for client in task.clients]
        task.record(task.settings["schedule"][central_iteration], scores)
        return False, Metrics()


def main(task: Task) -> None:
    settings, classifier = task.settings, Classifier(task)
    turns = (client for chosen in settings["schedule"] for client in chosen)
    users = FederatedDataset(lambda name: Shuffled(task.data[name, "train"], name), turns.__next__)
    TrainingOnly().run(
        NNAlgorithmParams(settings["rounds"], 1, len(settings["schedule"][0]), None),
        SimulatedBackend(users, users, [WeightByDatapoints()]),
        PyTorchModel(classifier, torch.optim.SGD, torch.optim.SGD(classifier.parameters(), lr=1)),
        NNTrainHyperParams(settings["batch_size"], settings["local_epochs"], settings["lr"]),
        callbacks=[EvaluateEveryone(task)],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    main(Task(sys.argv[1]))

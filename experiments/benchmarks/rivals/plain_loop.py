"""FedAvg as one loop on all cores, with everything in memory: python plain_loop.py FOLDER"""

import sys

import torch
from task import Task


def main(task: Task) -> None:
    model = task.new_model()
    shared = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for chosen in task.settings["schedule"]:
        total = {name: torch.zeros_like(tensor) for name, tensor in shared.items()}
        images = 0
        for client in chosen:
            model.load_state_dict(shared)
            images += (count := task.train(model, client))
            for name, tensor in model.state_dict().items():
                total[name].add_(tensor, alpha=count)
        shared = {name: tensor / images for name, tensor in total.items()}
        model.load_state_dict(shared)
        task.record(chosen, [task.evaluate(model, client) for client in task.clients])


if __name__ == "__main__":
    main(Task(sys.argv[1]))

"""FedAvg in the manner of Flower's tutorial: the stock strategy, and one node for each client.

In Flower's favour, each worker builds its model once, where the tutorial does for each message.
"""

from functools import cache

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from task import Task
from torch import nn

client_app = ClientApp()
server_app = ServerApp()


@cache
def _warm(folder: str) -> tuple[Task, nn.Module]:
    return (task := Task(folder)), task.new_model()


def _receive(message: Message, context: Context) -> tuple[Task, nn.Module, int]:
    task, model = _warm(str(context.run_config["folder"]))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return task, model, int(context.node_config["partition-id"])


@client_app.train()
def train(message: Message, context: Context) -> Message:
    task, model, number = _receive(message, context)
    metrics = {"num-examples": task.train(model, task.clients[number]), "client": number}
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord(metrics)}
    return Message(RecordDict(content), reply_to=message)


@client_app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    task, model, number = _receive(message, context)
    metrics = {"num-examples": 1, "scores": list(task.evaluate(model, task.clients[number]))}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    task = Task(str(context.run_config["folder"]))
    trained: list[str] = []

    def note_trained(replies: list[RecordDict], _: str) -> MetricRecord:
        trained[:] = [task.clients[reply["metrics"]["client"]] for reply in replies]
        return MetricRecord()

    def record(replies: list[RecordDict], _: str) -> MetricRecord:
        if (len(trained), len(replies)) != (len(task.settings["schedule"][0]), len(task.clients)):
            raise RuntimeError("clients failed, so this round did less work than the others' do")
        task.record(trained, [reply["metrics"]["scores"] for reply in replies])
        return MetricRecord()

    strategy = FedAvg(
        fraction_train=task.settings["fraction"],
        min_train_nodes=len(task.settings["schedule"][0]),
        min_evaluate_nodes=len(task.clients),
        min_available_nodes=len(task.clients),
        train_metrics_aggr_fn=note_trained,
        evaluate_metrics_aggr_fn=record,
    )
    strategy.start(grid, ArrayRecord(task.new_model().state_dict()), task.settings["rounds"])

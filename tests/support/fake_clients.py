"""A plan of tiny arrays, and clients that answer a round's requests without any model."""

import numpy as np

from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import PhasePlan, Plan, SplitSizes, TensorSpec
from fl_sim.server.requests import Responses
from fl_sim.server.round import run_round
from fl_sim.server.state import State
from fl_sim.server.stopping import is_over
from fl_sim.settings.fields import validate


def initial_state(sizes=(10, 10, 10), rounds=3, phases=None, kinds=None, **settings):
    """Clients a, b, ... with so many training images. Each shared tensor starts as four ones."""
    kinds = kinds or {"w": "parameter"}
    clients = dict(zip("abcdefghijklmnopqrstuvwxyz", sizes, strict=False))
    checked = validate({"rounds": rounds, "batch_size": 10} | settings)
    job = Job(
        run_id="r", settings=checked, classes=("x", "y"), clients=tuple(clients), image_size=8
    )
    plan = Plan(
        job=job,
        split_sizes={name: SplitSizes(n_train=n, n_val=2, n_test=2) for name, n in clients.items()},
        server=SplitSizes(),
        tensors={name: TensorSpec(shape=(4,), role="shared", kind=kinds[name]) for name in kinds},
        phases=phases or (PhasePlan(name="training", rounds=rounds),),
        fingerprints={},
        stored_size=(8, 8),
        device="cpu",
        chooses_round=bool(checked.patience),
    )
    return State(plan, {name: np.ones(4, np.float32) for name in kinds})


class FakeClients:
    """An exchange whose clients add a step to every number that they receive.

    `step` and `accuracy` are functions of the client and the round. A step may also be the whole
    upload, and either may be a failed ClientResult.
    """

    def __init__(self, step=lambda client, number: 0.1, accuracy=lambda client, number: 50.0):
        self.step, self.accuracy, self.requests = step, accuracy, []

    def __call__(self, request):
        self.requests.append(request)
        number = request.round_info.round
        phase, _ = request.state.plan.phase_at(number)
        results, uploads = {}, {}
        for client in sorted(request.workloads):
            answer = (self.step if request.kind == "train" else self.accuracy)(client, number)
            if isinstance(answer, ClientResult):
                results[client] = answer
            elif request.kind == "evaluate":
                scores = {"accuracy": answer, "balanced_accuracy": answer, "auc": answer}
                scores["loss"] = 100 - answer
                evaluation = Evaluation(test=scores, val=scores)
                results[client] = ClientResult(client=client, evaluation=evaluation)
            else:
                shared = request.state.shared
                if not isinstance(answer, dict):
                    names = phase.sends.get(client, shared)
                    answer = {name: shared[name] + np.float32(answer) for name in names}
                uploads[client] = answer
                results[client] = ClientResult(client=client, loss=float(ord(client) - ord("a")))
        return Responses(uploads.__getitem__, results)


def failure(client, error="it broke", **details):
    return ClientResult(client=client, error=error, **details)


def run_to_end(state, clients):
    """Return the state after each round."""
    states = []
    while not is_over(state):
        state = run_round(state, clients)
        states.append(state)
    return states

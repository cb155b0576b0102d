"""Methods that misbehave on cue, for the tests of faults."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import fl_sim


@dataclass(frozen=True)
class Faulty(fl_sim.Method):
    """FedRep with `joint`, until `clients` reach `round` while the file `cue` exists."""

    fault: str = "raise"
    clients: str = "c01"
    round: int = 2
    cue: str = "/"
    once: bool = False

    def private(self, model):
        return fl_sim.layer_names(model, "head")

    def train(self, model, trainer):
        trainer.fit(model)
        cue = Path(self.cue)
        if trainer.client not in self.clients or trainer.round != self.round or not cue.exists():
            return
        if self.once:
            cue.unlink()
        if self.fault == "nan":
            model.norm.weight.data[0] = torch.nan
        elif self.fault == "private-nan":
            model.head.weight.data[0] = torch.nan
        elif self.fault == "shape":
            model.norm.weight.data = torch.ones(5)
        elif self.fault == "memory":
            raise torch.OutOfMemoryError
        elif self.fault == "context":  # an index out of range trips an assertion on the GPU
            weight = model.norm.weight
            weight[torch.tensor([10**6], device=weight.device)].item()
        elif self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault == "hang":
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            raise ZeroDivisionError("<b>broken</b>")


@dataclass(frozen=True)
class Witness(Faulty):
    """Notes in the file `cue` the network namespace in which each client trained."""

    def train(self, model, trainer):
        trainer.fit(model)
        time.sleep(1)  # or one worker could claim every client
        with open(self.cue, "a") as file:
            print(os.readlink("/proc/self/ns/net"), file=file)


@dataclass(frozen=True)
class FaultyLocal(Faulty):
    def private(self, model):
        return set(model.state_dict())


@dataclass(frozen=True)
class Unrepeatable(fl_sim.Method):
    def train(self, model, trainer):
        trainer.fit(model)
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # deterministic on no device


@dataclass(frozen=True)
class Scaled(fl_sim.Method):
    """FedRep with `joint`, in which `clients` multiply their update from `round` on."""

    factor: float = 1.0
    clients: str = "c01"
    round: int = 1
    head: bool = True

    def private(self, model):
        return fl_sim.layer_names(model, "head") if self.head else set()

    def train(self, model, trainer):
        kept = self.private(model)
        body = [(p, p.detach().clone()) for name, p in model.named_parameters() if name not in kept]
        trainer.fit(model)
        if trainer.client in self.clients and trainer.round >= self.round:
            for parameter, received in body:
                parameter.data.copy_(received + self.factor * (parameter.data - received))


@dataclass(frozen=True)
class Poisoned(Faulty):
    """From `round` on, the shared weights are finite and ordinary, but give NaN."""

    def build(self, model):
        model.register_buffer("poison", torch.zeros(1))
        model.head.register_forward_hook(lambda _, __, out: out + 0 * (0.001 - model.poison).log())
        return model

    def train(self, model, trainer):
        trainer.fit(model)
        model.poison.fill_(0.002 * (trainer.round >= self.round))


@dataclass(frozen=True)
class Unscored(Faulty):
    """`clients` give NaN whenever they are evaluated."""

    def train(self, model, trainer):
        trainer.fit(model)

    def personalize(self, model, trainer):
        if trainer.client in self.clients:
            model.head.bias.data.fill_(torch.nan)


class AlwaysFails(fl_sim.Method):
    def train(self, model, trainer):
        raise RuntimeError("it cannot")


@dataclass(frozen=True)
class Stalling(Faulty):
    """While the file `cue` exists, `clients` train in `round` for ever, and say so."""

    def train(self, model, trainer):
        trainer.fit(model)
        while (
            trainer.client in self.clients
            and trainer.round == self.round
            and Path(self.cue).exists()
        ):
            Path(self.cue).write_text(str(os.getpid()))
            time.sleep(0.2)

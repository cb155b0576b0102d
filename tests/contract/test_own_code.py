"""A user's own method, aggregator or Dataset is run as it is written, or the user hears why not."""

import random
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from samples import TINY, picture, private

import fl_sim

CELL = """
import functools
import numpy as np
import fl_sim

LAYERS = ("head",)
CHOICES = {"times": [1]}
SCALES = np.ones(2000)

class Base:
    def passes(self):
        return 1

class Helper(Base):
    def __init__(self):
        self.more = 0

    @staticmethod
    def extra():
        return 0

@functools.cache
def doubled(by=1):
    return by

class Mine(fl_sim.Method):
    def private(self, model):
        return {name for layer in LAYERS for name in fl_sim.layer_names(model, layer)}

    def train(self, model, trainer):
        helper = Helper()
        count = helper.passes() + helper.more + helper.extra() + CHOICES["times"][0] + doubled()
        trainer.fit(model, steps=count + int(SCALES[1000]))
"""


def from_notebook(monkeypatch, text):
    monkeypatch.setitem(sys.modules, "notebook_cells", module := ModuleType("notebook_cells"))
    exec(text, vars(module))
    return module.Mine


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('("head",)', '("head", "norm")'),
        ("[1]", "[2]"),
        ("np.ones(2000)", "np.ones(2000); SCALES[1000] = 2"),
        ("return 1", "return 2"),
        ("self.more = 0", "self.more = 1"),
        ("return 0", "return 1"),
        ("by=1", "by=2"),
    ],
)
def test_an_edit_anywhere_that_a_notebooks_method_reaches_reuses_no_run(
    tiny, monkeypatch, old, new
):
    tiny |= {"rounds": 1}
    first = fl_sim.run(**tiny, method=from_notebook(monkeypatch, CELL))
    assert fl_sim.run(**tiny, method=from_notebook(monkeypatch, CELL + "UNUSED = 1")) == first
    with pytest.raises(fl_sim.InputError, match="its code was edited"):
        fl_sim.run(**tiny, method=from_notebook(monkeypatch, CELL.replace(old, new)))


class Halves(fl_sim.Aggregator):
    def update(self, state, shared, uploads):
        return state, {name: one / 2 for name, one in shared.items()}


class EachItsOwn(fl_sim.Method):
    def plan_phases(self, model, run):
        names, clients, rounds = sorted(model.state_dict()), run.clients, run.rounds
        return [fl_sim.Phase("own", rounds, sends=lambda client: {names[clients.index(client)]})]


@pytest.mark.parametrize("method", [EachItsOwn, "local", "closed-form"])
def test_an_aggregator_that_would_never_be_called_is_refused(tiny, method):
    with pytest.raises(fl_sim.InputError, match="Halves would never be called"):
        fl_sim.run(**tiny, method=method, aggregator=Halves)


class Counts(fl_sim.Method):
    def build(self, model):
        model.register_buffer("visits", torch.zeros((), dtype=torch.int64))
        return model

    def private(self, model):
        return {"visits"}

    def train(self, model, trainer):
        model.visits += 1
        trainer.fit(model)


def test_a_private_integer_buffer_is_kept_from_round_to_round(tiny):
    summary = fl_sim.run(**tiny, method=Counts)
    visits = private("run", next(iter(summary["clients"])))["visits"]
    assert visits == 2 and visits.dtype == torch.int64
    assert not fl_sim.run(**tiny | {"out": "pooled"}, method=Counts, scope="pooled")["left_out"]


@pytest.mark.parametrize(
    ("key", "code"),
    [
        ("method", "Method):\n    def train(self, model, trainer):\n        model.nothing"),
        ("aggregator", "Aggregator):\n    def update(self, *given):\n        given.nothing"),
    ],
)
def test_an_error_in_a_users_code_names_its_file_and_line(tiny, key, code):
    Path(f"faulty_{key}.py").write_text(f"import fl_sim\nclass Mine(fl_sim.{code}")
    with pytest.raises(fl_sim.RunError, match=rf"nothing.*\(faulty_{key}.py, line 4, in \w+\)"):
        fl_sim.run(**tiny | {key: f"faulty_{key}:Mine"})


@pytest.mark.parametrize("chance", [0, 0.5])
def test_a_datasets_random_transform_is_warned_of(chance, caplog):
    rng, flips = np.random.default_rng(0), random.Random(0)
    pictures = [picture(number % 2, rng) for number in range(40)]

    class Flipped(torch.utils.data.Dataset):
        def __len__(self):
            return len(pictures)

        def __getitem__(self, at):
            return pictures[at][:, :: -1 if flips.random() < chance else 1], at % 2

    fl_sim.run(**TINY, data=Flipped(), clients=2, partition="iid", out="run")
    assert ("Take out its random transforms" in caplog.text) == bool(chance)


@pytest.mark.long
def test_accounting_for_privacy_leaves_the_hosts_root_logger_alone(tiny):
    given = tiny | {"method": "linear-probe", "partition": "iid", "epsilon": 3, "rounds": 1}
    code = f"import logging, fl_sim; fl_sim.run(**{given}); assert not logging.root.handlers"
    subprocess.run([sys.executable, "-c", code], check=True)

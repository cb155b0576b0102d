"""A user's method is run as it is written, and an edit to it is never mixed into a run."""

import importlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from samples import ROOT, command, flags, metrics, outcome, private, shared
from timm.models import VisionTransformer
from torch.nn.functional import cross_entropy

import fl_sim

MODULE = '''
"""Mine."""
import fl_sim
from mine_helper import scaled

EPOCHS = {"train": 1}
ROUNDS = 2

def epochs():
    return EPOCHS["train"]

class Base(fl_sim.Method):
    def private(self, model):
        return set()

class Mine(Base):
    def train(self, model, trainer):
        # one pass
        trainer.fit(model, epochs=scaled(epochs()), steps=None)

def make(steps):
    class Made(Base):
        def train(self, model, trainer):
            trainer.fit(model, steps=steps)
    return Made

Made = make(1)
model = "unrelated"
'''
HELPER = "def scaled(n):\n    return n\ndef unused():\n    return 7\n"


@pytest.fixture
def edit(monkeypatch):
    def write(old="", new=""):
        for name, text in {"mine": MODULE, "mine_helper": HELPER}.items():
            Path(f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write()
    return write


@pytest.mark.parametrize(
    "change",
    [
        ("steps=None", "steps=3"),
        ('{"train": 1}', '{"train": 2}'),
        ("ROUNDS = 2", 'EPOCHS["train"] = 3'),
        ("return set()", "return set() | set()"),
        ("return n", "return 2 * n"),
    ],
    ids=["the class", "a constant", "a later assignment", "its base", "another module"],
)
@pytest.mark.long
def test_an_edited_method_neither_resumes_nor_exports(tiny, edit, change):
    fl_sim.run(**tiny, method="mine:Mine")
    command("export", "run", "--out", "before")
    edit(*change)
    for rounds in (2, 3):
        status, output, errors = command(
            "run", *flags(tiny), "--method=mine:Mine", "--rounds", rounds
        )
        assert (status, output, "the method mine:Mine has changed" in errors) == (2, "", True)
    assert "has changed" in command("export", "run", "--out", "after")[2]
    assert "has changed" in fl_sim.load("before").warnings[-1]
    edit()
    assert fl_sim.run(**tiny | {"rounds": 3}, method="mine:Mine")["rounds"] == 3


@pytest.mark.parametrize(
    "change",
    [
        ("# one pass", "# a pass\n\n"),
        ("Mine(Base):", 'Mine(Base):\n    """Documented."""'),
        ("ROUNDS = 2", "ROUNDS = 3"),
        ("unrelated", "other"),
        ("return 7", "return 8"),
    ],
)
@pytest.mark.long
def test_an_edit_that_the_method_cannot_feel_resumes(tiny, edit, change):
    fl_sim.run(**tiny, method="mine:Mine")
    edit(*change)
    assert fl_sim.run(**tiny | {"rounds": 3}, method="mine:Mine")["rounds"] == 3


def test_an_edit_to_how_a_class_is_made_counts(tiny, edit):
    fl_sim.run(**tiny, method="mine:Made")
    edit("make(1)", "make(8)")
    with pytest.raises(fl_sim.InputError, match="the method mine:Made has changed"):
        fl_sim.run(**tiny, method="mine:Made")


def test_old_code_in_memory_is_not_recorded_as_the_edited_file(tiny, edit):
    fl_sim.run(**tiny, method="mine:Mine")
    Path("mine.py").write_text(MODULE.replace("steps=None", "steps=3"))
    with pytest.raises(fl_sim.InputError, match="Reload its module"):
        fl_sim.run(**tiny | {"out": "other"}, method="mine:Mine")


def test_a_method_with_no_file_is_compared_too(tiny, monkeypatch):
    def typed(steps):
        monkeypatch.setitem(sys.modules, "typed", module := type(sys)("typed"))
        text = "import fl_sim\nclass Own(fl_sim.Method):\n def train(s, m, t): t.fit(m, steps=%d)"
        exec(text % steps, vars(module))
        return module.Own

    fl_sim.run(**tiny, method=typed(1))
    fl_sim.run(**tiny | {"rounds": 3}, method=typed(1))
    with pytest.raises(fl_sim.InputError, match="has changed"):
        fl_sim.run(**tiny | {"rounds": 3}, method=typed(2))


class NegatedViT(VisionTransformer):
    def forward(self, x):
        return -super().forward(x)


@dataclass(frozen=True)
class Negated(fl_sim.Method):
    by_hand: bool = False

    def build(self, model):
        model.__class__ = NegatedViT
        return model

    def train(self, model, trainer):
        if not self.by_hand:
            trainer.fit(model, only=fl_sim.layer_names(model, "head"), epochs=3)
            return
        optimizer = trainer.optimizer(model.head.parameters())
        for images, labels in trainer.batches(epochs=3):
            trainer.loss(model, images, labels).backward()
            optimizer.step()
            model.zero_grad()


def test_training_the_head_alone_goes_through_a_users_forward(tiny):
    for by_hand in (False, True):
        fl_sim.run(**tiny | {"out": f"{by_hand}"}, method=Negated, method_args={"by_hand": by_hand})
    assert outcome("False") == outcome("True")


@dataclass(frozen=True)
class Meddling(fl_sim.Method):
    """Changes all that it can, and notes in a private buffer what it found on arriving."""

    def build(self, model):
        for name in ("frozen", "rebound", "found"):
            model.register_buffer(name, torch.zeros(1))
        model.register_buffer("counter", torch.zeros(1, dtype=torch.int64))
        model.register_buffer("unsaved", torch.zeros(1), persistent=False)
        model.plain = 0
        return model

    def private(self, model):
        return {"found"}

    def frozen(self, model):
        return {"frozen", "rebound"}

    def train(self, model, trainer):
        left = model.frozen + model.rebound + model.counter + model.unsaved + model.plain
        hooked = model(torch.zeros(1, 3, 8, 8)).abs().sum() == 0
        model.found = model.found + 1 + 10 * (left + hooked + (not model.head.bias.requires_grad))
        trainer.fit(model)
        self.personalize(model, trainer)

    def personalize(self, model, trainer):
        for buffer in (model.frozen, model.counter, model.unsaved):
            buffer += 1
        model.rebound, model.plain = model.rebound + 1, model.plain + 1
        model.head.register_forward_hook(lambda _, __, output: 0 * output)
        model.head.bias.requires_grad_(False)


def test_nothing_that_a_method_changes_reaches_the_next_client(tiny):
    clients = fl_sim.run(**tiny, method=Meddling)["clients"]
    assert [private("run", name)["found"].item() for name in clients] == [2, 2, 2]


@dataclass(frozen=True)
class OwnLoss(fl_sim.Method):
    recorded: bool = False

    def train(self, model, trainer):
        optimizer = trainer.optimizer(model.parameters())
        for images, labels in trainer.batches():
            (loss := cross_entropy(model(images), labels)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if self.recorded:
                trainer.record_loss(loss, len(labels))


@pytest.mark.report
def test_a_loss_of_your_own_is_null_unless_you_record_it(tiny):
    def losses(out, **given):
        fl_sim.run(**tiny | {"out": out}, **given)
        return [record["train_loss"] for record in metrics(out)]

    assert losses("silent", method=OwnLoss) == [None, None]
    recorded = losses("recorded", method=OwnLoss, method_args="recorded=true")
    assert recorded == pytest.approx(losses("built-in", method="fedavg"), abs=1e-4)


@dataclass(frozen=True)
class Probe(fl_sim.Method):
    def frozen(self, model):
        return set(model.state_dict()) - fl_sim.layer_names(model, "head")


class CachedProbe(Probe):
    allowed_speedups = ("features",)


@pytest.fixture
def embedded(monkeypatch):
    """The sizes of the batches of real images that have gone through a ViT's body."""
    sizes, forward = [], VisionTransformer.forward_features

    def counting(self, x, *rest, **more):
        sizes.extend([len(x)] if x.any() else [])
        return forward(self, x, *rest, **more)

    monkeypatch.setattr(VisionTransformer, "forward_features", counting)
    return sizes


def test_a_users_probe_computes_each_feature_once_if_it_asks_to(tiny, embedded):
    settings = tiny | {"rounds": 3, "cache_dir": "cache"}
    fl_sim.run(**settings | {"out": "plain"}, method=Probe)
    assert sum(embedded) == 3 * 96
    embedded.clear()
    fl_sim.run(**settings, method=CachedProbe)
    assert sum(embedded) == 96
    torch.testing.assert_close(shared("run"), shared("plain"), atol=1e-5, rtol=0)


def test_the_manuals_method_with_phases_probes_and_then_fine_tunes(
    tiny, embedded, traffic, monkeypatch
):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    (source,) = (block for block in blocks if "plan_phases" in block)
    Path("phased.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    fl_sim.run(**tiny, method="phased:ProbeFirst", method_args="probe-rounds=3", cache_dir="cache")
    assert [record["phase"] for record in metrics("run")] == ["probe"] * 3 + ["tune"] * 2
    assert sum(embedded) == 96 + 2 * 96
    sent = {one.phase: set(one.up["c00"]) for one in traffic if one.kind == "train"}
    assert sent == {"probe": {"head.weight", "head.bias"}, "tune": set(shared("run"))}
    assert command("export", "run", "--out", "model")[0] == 0


@dataclass(frozen=True)
class Phased(fl_sim.Method):
    fault: str = ""

    def plan_phases(self, model, run):
        return {
            "": [fl_sim.Phase("a", run.rounds // 2), fl_sim.Phase("b", run.rounds // 2)],
            "twice": [fl_sim.Phase("a", 1), fl_sim.Phase("a", 1)],
            "empty": [fl_sim.Phase("a", 0)],
            "unknown": [fl_sim.Phase("a", 1, sends=lambda _: {"haed.bias"})],
        }[self.fault]


@pytest.mark.parametrize(
    ("fault", "cause"), [("twice", "distinct names"), ("empty", "0 rounds"), ("unknown", "haed")]
)
def test_bad_phases_are_refused_before_training(tiny, fault, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**tiny, method=Phased, method_args={"fault": fault})


def test_more_rounds_are_refused_if_they_would_move_a_phase_that_is_over(tiny):
    fl_sim.run(**tiny, method=Phased)
    with pytest.raises(fl_sim.InputError, match="moves the method's phases"):
        fl_sim.run(**tiny | {"rounds": 4}, method=Phased)

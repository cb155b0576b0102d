"""The command line, as a person at a terminal and a program that reads its output see it."""

import re
from pathlib import Path

import psutil
import pytest
from samples import command

from fl_sim.cli import EXAMPLES
from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed


@pytest.mark.parametrize("name", [action.__name__ for action in EXAMPLES])
def test_each_commands_help_has_an_example(name):
    status, output, _ = command(name, "--help")
    assert (status, f"Example: fl-sim {name} " in output) == (0, True)


def test_help_has_every_flag_in_a_group(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    output = command("run", "-h")[1]
    assert set(re.findall(r"--([a-z-]+)", output)) >= set(map(dashed, Settings.model_fields))
    assert output.index("Split") < output.index("--alpha") < output.index("Training")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name a command"),
        ("rnu", "Did you mean 'run'?"),
        ("run --out --rounds 3", "--out needs a value"),
        ("run --rounds", "--rounds needs a value"),
        ("run --keep-splits=maybe", "valid boolean"),
        ("run --aggregator medain", "Did you mean 'median'?"),
        ("run --aggregator fedadam --aggregator-args beta=1", "has no argument 'beta'"),
        ("export run", "--out"),
        ("report a b", "extra argument"),
        ("provision --port x --out k", "not a valid integer"),
    ],
)
def test_a_mistake_in_the_words_exits_2_with_one_message(words, cause):
    status, _, errors = command(*words.split())
    assert (status, errors.count("error:"), cause in errors) == (2, 1, True), errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--method fedprefix", "Did you mean 'fedperfix'?"),
        ("--round 3", "Did you mean '--rounds'?"),
        ("--method-args hiden=3", "Did you mean 'hidden'?"),
        ("--method-args hidden=0", "hidden = 0 should be greater than or equal to 1"),
        ("--method-args depth=9", "has 4 attention layers"),
        ("--method-args hidden", "name=value"),
        ("--partition dirichelt", "Did you mean 'dirichlet'?"),
        ("--model resnet81", "unknown model 'resnet81'. Did you mean"),
        ("--model-args widht=3", "widht"),
        ("--model-args checkpoint_path=x.pt", "cannot set 'checkpoint_path'"),
        ("--weights runs/x.pt", "x.pt does not exist"),
        ("--alpha 0", "alpha = '0' should be greater than 0"),
        ("--lr nan", "finite"),
        ("--fraction 1.5", "less than or equal to 1"),
        ("--rounds two", "valid integer"),
        ("--clients 100001", "100000"),
        ("--test-fraction 0.6 --val-fraction 0.4", "no images for training"),
        ("--clients 500", "need 5,000 images"),
        ("--model resnet18 --image-size 32", "no attention layers"),
        ("--method nowhere:Nothing", "No module named 'nowhere'"),
        ("--method pathlib:Path", "not a subclass"),
        ("--data nowhere", "does not exist"),
        ("office-home", "Give the path of your images"),
        ("cifar1000", "Did you mean 'cifar100'?"),
    ],
)
def test_a_mistake_exits_2_with_one_message_before_ray_starts(words, message, monkeypatch):
    monkeypatch.setattr("subprocess.run", None)  # `flwr run`, which is what starts Ray
    children = psutil.Process().children(recursive=True)
    status, output, errors = command("run", *words.split())
    assert (status, output, errors.count("error:")) == (2, "", 1)
    assert message in errors
    assert not list(Path().iterdir())
    assert psutil.Process().children(recursive=True) == children

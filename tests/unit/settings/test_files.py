import json
import re
import tomllib
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import ROOT, TINY_RESNET, command, flags, resolved

import fl_sim
from fl_sim.methods.registry import METHODS
from fl_sim.settings.fields import Settings, keys_where
from fl_sim.settings.files import presets, read_settings, with_presets
from fl_sim.settings.layers import parse_arguments
from fl_sim.settings.spelling import dashed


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


def test_later_files_override_earlier_ones_and_paths_are_relative_to_their_file(tmp_path):
    Path("sub").mkdir()
    Path("sub/mine.toml").write_bytes(
        'data = "é\\\\scans"\r\nLR = 0.5\r\n[method-args]\r\nhidden = 8\r\n'.encode("utf-16")
    )
    settings = resolved(
        with_presets({"preset": ["fedperfix", "sub/mine.toml"], "rounds": 2}, tmp_path)
    )
    assert (settings.lr, settings.rounds, settings.batch_size) == (0.5, 2, 64)
    assert settings.data == str(tmp_path / "sub/é/scans")
    assert settings.method_args == {"hidden": 8, "scale": 1.5, "prefix": "add"}
    assert (
        resolved(with_presets({"preset": "fedperfix", "method": "fedavg"}, tmp_path)).method_args
        == {}
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epochs = 1", "mine.toml: unknown setting 'epochs'"),
        ("lr = 0,1", "line 1"),
        ("data = “x”", "straight quotes"),
        ('data = "C:\\Users"', "Windows path"),
        ('preset = "mine.toml"', "includes itself"),
        ("rounds = true", "should be a number"),
    ],
)
def test_a_bad_settings_file_is_refused_with_its_cause(text, cause):
    Path("mine.toml").write_text(text)
    status, _, errors = command("run", "mine.toml")
    assert status == 2
    assert cause in errors


@given(
    st.dictionaries(
        st.from_regex(r"[a-z][a-z_]{0,6}", fullmatch=True),
        st.integers() | st.booleans() | st.floats(-9, 9) | st.sampled_from(["add", "norm,head"]),
    )
)
def test_arguments_as_text_equal_the_table(arguments):
    assert (
        parse_arguments("method_args", ",".join(f"{k}={v}" for k, v in arguments.items()))
        == arguments
    )


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid(name):
    recipes = {"pretrained": "lora", "private": "lora", "a2xp-prefix": "a2xp"}
    expected = name if name in METHODS else recipes.get(name, "fedperfix")
    assert resolved(read_settings(name, Path())).method == expected


def test_every_method_has_a_preset():
    assert set(METHODS) <= set(presets())


def test_flwr_run_and_the_manual_know_every_key():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert set(declared) == {dashed(key) for key in keys_where(lambda tags: not tags.launcher)}
    assert set(map(dashed, Settings.model_fields)) <= set(
        re.findall(r"`([a-z-]+)`", (ROOT / "docs/settings.md").read_text())
    )


def test_the_data_command_counts_what_a_run_trains_on(tiny):
    shown = json.loads(command("data", *flags(tiny), "--json")[1])
    clients = fl_sim.run(**tiny)["clients"]
    assert shown["clients"] == {
        name: {key: one[key] for key in ("n_train", "n_val", "n_test")}
        for name, one in clients.items()
    }


@pytest.mark.parametrize("model", [{}, TINY_RESNET | {"method": "fedbn"}], ids=["vit", "resnet"])
def test_a_client_of_one_training_image_still_trains(tiny, model):
    summary = fl_sim.run(
        **tiny | model | {"clients": 48, "rounds": 1, "fraction": 0.1}, min_samples=2, alpha=1e-9
    )
    assert {one["n_train"] for one in summary["clients"].values()} == {1}
    assert not summary["left_out"]

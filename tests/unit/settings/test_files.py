from pathlib import Path

import pytest
from samples import command, resolved

from fl_sim.methods.registry import METHODS
from fl_sim.settings.files import presets, read_settings, with_presets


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


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid(name):
    recipes = {
        "pretrained": "lora",
        "private": "lora",
        "a2xp-prefix": "a2xp",
        "segmentation": "fedavg",
    }
    expected = name if name in METHODS else recipes.get(name, "fedperfix")
    assert resolved(read_settings(name, Path())).method == expected


def test_every_method_has_a_preset():
    assert set(METHODS) <= set(presets())

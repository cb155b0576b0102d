"""Every flag takes effect, or is refused, or is named as ignored."""

import json
from pathlib import Path

import pytest
from samples import command, flags


def test_data_does_not_describe_the_digits_in_the_place_of_real_sites():
    status, output, errors = command("data", "--federation", "kits/server")
    assert (status, output) == (2, "") and "real sites hold their own data" in errors


@pytest.mark.parametrize(
    ("words", "note"),
    [
        ("--lr 0.1 --rounds 3 --seed 1", "--rounds, --lr are ignored, since this command only"),
        ("--partition iid --alpha 3", "`alpha` is ignored"),
        ("--shards 3", "`shards` is ignored"),
        ("--bit-depth 12", "--bit-depth is ignored, since the data holds arrays"),
        ("--data-root here", "--data-root is ignored"),
        ("--alpha 3 --seed 1 --method fedavg", ""),
    ],
)
def test_data_names_the_flags_that_do_not_bear_on_the_split(shapes, words, note):
    status, _, errors = command("data", "--data", shapes, "--clients", 2, "--json", *words.split())
    assert status == 0 and note in errors and ("ignored" in errors) == bool(note)


@pytest.mark.parametrize(
    ("words", "note"),
    [
        ("--method closed-form", "--rounds, --local-epochs, --lr are ignored"),
        ("--workers 2", "--workers is ignored, since the engine inline"),
        ("--site-timeout 5", "--site-timeout is ignored"),
        ("--scope alone --fraction 0.5", "--fraction is ignored"),
        ("--fraction 0.5", ""),
    ],
)
def test_a_run_names_the_flags_that_it_cannot_use(tiny, words, note):
    status, _, errors = command("run", *flags(tiny), *words.split())
    assert status == 0 and note in errors and ("ignored" in errors) == bool(note)


@pytest.mark.parametrize(
    ("words", "is_on"), [("mine.toml", True), ("false mine.toml", False), ("on mine.toml", True)]
)
def test_a_switch_takes_only_a_yes_or_a_no(tiny, words, is_on):
    Path("mine.toml").write_text('method = "fedavg"')
    assert command("run", *flags(tiny), "--secure-aggregation", *words.split())[0] == 0
    settings = json.loads(Path("run/run.json").read_text())["job"]["settings"]
    assert (settings["method"], settings["secure_aggregation"]) == ("fedavg", is_on)

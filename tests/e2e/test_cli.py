"""Every flag takes effect, or is refused, or is named as ignored."""

import io
import json
import logging
import re
from pathlib import Path

import pytest
from samples import TINY_RESNET, command, flags

import fl_sim
from fl_sim.utils.terminal import show_log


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


def test_the_data_command_counts_what_a_run_trains_on(tiny):
    shown = json.loads(command("data", *flags(tiny), "--json")[1])
    clients = fl_sim.run(**tiny)["clients"]
    assert shown["clients"] == {
        name: {key: one[key] for key in ("n_train", "n_val", "n_test")}
        for name, one in clients.items()
    }


@pytest.mark.parametrize("model", [{}, TINY_RESNET | {"method": "fedbn"}], ids=["vit", "resnet"])
@pytest.mark.long
def test_a_client_of_one_training_image_still_trains(tiny, model):
    summary = fl_sim.run(
        **tiny | model | {"clients": 48, "rounds": 1, "fraction": 0.1}, min_samples=2, alpha=1e-9
    )
    assert {one["n_train"] for one in summary["clients"].values()} == {1}
    assert not summary["left_out"]


def test_a_terminal_gets_one_bar_and_a_log_gets_a_line_for_each_round(tiny, monkeypatch):
    assert len(re.findall(r"^round \d/2 .* left$", command("run", *flags(tiny))[2], re.M)) == 2

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    show_log(screen := Terminal())
    try:
        fl_sim.run(**tiny | {"out": "[red]again"})
    finally:
        logger = logging.getLogger("fl_sim")
        logger.handlers, logger.propagate = [], True
    images, _, heading, workers, bar, end, *_ = screen.getvalue().split("\n")
    assert "in 3 classes" in images and heading.endswith("[red]again")
    assert "workers: 1 on the CPU" in workers
    assert re.search("━.*round 1/2.*\r.*━.*round 2/2", bar)
    assert end.startswith("\x1b[?25hoverall accuracy")  # the cursor is shown again

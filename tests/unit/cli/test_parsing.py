"""The command line, as a person at a terminal and a program that reads its output see it."""

import io
import logging
import re
import subprocess
import sys

import pytest
from samples import command, flags

import fl_sim
from fl_sim.cli import EXAMPLES
from fl_sim.reports.table_formats import byte_size
from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed
from fl_sim.utils.terminal import aligned, show_log


@pytest.mark.parametrize("name", [action.__name__ for action in EXAMPLES])
def test_each_commands_help_has_an_example(name):
    status, output, _ = command(name, "--help")
    assert (status, f"Example: fl-sim {name} " in output) == (0, True)


def test_help_has_every_flag_in_a_group(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    output = command("run", "-h")[1]
    assert set(re.findall(r"--([a-z-]+)", output)) >= set(map(dashed, Settings.model_fields))
    assert output.index("Split") < output.index("--alpha") < output.index("Training")


def test_help_and_mistakes_load_no_pytorch():
    script = """
import sys
from fl_sim.cli import main
lines = ["--help", "run --help", "site -h", "run --round 3", "run --lr 0", "sweep x --sed 1", "rnu"]
assert [main(line.split()) for line in lines] == [0, 0, 0, 2, 2, 2, 2]
assert not {"torch", "flwr", "ray", "matplotlib"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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


def test_a_table_keeps_its_text_and_its_columns():
    rows = [["client", "n"], ["[b]:smile:\x1b", 1000], ["x" * 300, ""]]
    assert aligned(rows).split("\n") == [
        f"{'client':300}     n",
        "[b]:smile:\\x1b".ljust(300) + "  1000",
        "x" * 300,
    ]


def test_sizes_are_decimal():
    shown = [byte_size(count) for count in (0, 1, 999, 1500, 2.5e6, 3e9)]
    assert shown == ["0 B", "1 B", "999 B", "1.5 kB", "2.5 MB", "3.0 GB"]

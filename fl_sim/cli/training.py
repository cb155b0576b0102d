"""The commands that train, and that look at data and results."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from fl_sim.basics.terminal import describe_result
from fl_sim.cli.parsing import Parser, absolute_path, given_settings
from fl_sim.config import RawSettings, merge, validate
from fl_sim.settings_files import presets, read_settings

log = logging.getLogger("fl_sim")


def _read_run_settings(
    parser: Parser, words: Sequence[str]
) -> tuple[RawSettings, argparse.Namespace]:
    parser.add_argument(
        "files", nargs="*", metavar="FILE.toml", help=f"or a preset: {', '.join(presets())}"
    )
    parser.add_settings()
    arguments = parser.read(words)
    raw = merge(
        *(read_settings(name, Path.cwd()) for name in arguments.files), given_settings(arguments)
    )
    validate(raw)
    return raw, arguments


def run(parser: Parser, words: Sequence[str]) -> None:
    """Train. Later files override earlier ones, and flags override files."""
    raw, _ = _read_run_settings(parser, words)
    from fl_sim.launcher import launch

    print(describe_result(*launch(raw)))


def data(parser: Parser, words: Sequence[str]) -> None:
    """Check the data, and show and plot its split."""
    parser.add_argument(
        "--json", action="store_true", help="print the classes and each client's counts"
    )
    raw, arguments = _read_run_settings(parser, words)
    from fl_sim.experiments import data_report
    from fl_sim.runs.planning import resolve
    from fl_sim.runs.splitting import split_data

    split = split_data(resolve(raw))
    # Before any printing, which a reader such as `head` may cut off.
    page = data_report.write_page(split) if not arguments.json or "out" in raw else None
    for note in split.warnings + split.notes:
        log.warning("%s", note)
    print(json.dumps(data_report.as_json(split)) if arguments.json else data_report.as_text(split))
    if page:
        log.info("plots and images: %s", page)


def sweep(parser: Parser, words: Sequence[str]) -> None:
    """Run a grid of settings and seeds, and write its tables and report."""
    parser.add_argument("file", metavar="FILE.toml")
    parser.add_argument(
        "--check", action="store_true", help="validate every cell, and train nothing"
    )
    parser.add_settings()
    arguments = parser.read(words)
    from fl_sim.experiments.grid import read_sweep

    grid = read_sweep(arguments.file, given_settings(arguments))
    out = Path(grid.cells[0][1].get("out") or Path.cwd() / "runs" / grid.name)
    from fl_sim.experiments.runner import Runner
    from fl_sim.experiments.sweep import check_sweep, failure, run_sweep

    if arguments.check:
        with Runner() as runner:
            print(
                f"{len(grid.cells)} cells are valid; {len(check_sweep(grid, out, runner))} "
                "are still to run"
            )
        return
    failed = run_sweep(grid, out)
    print(f"{(out / 'table.md').read_text(encoding='utf-8')}\nreport: {out / 'report.html'}")
    if failed:
        raise failure(failed, grid)


def report(parser: Parser, words: Sequence[str]) -> None:
    """Rebuild the tables and plots of a run or a sweep."""
    parser.add_argument("folder", metavar="DIR", type=absolute_path)
    folder = parser.read(words).folder
    from fl_sim.experiments.results import SWEEP_FILE
    from fl_sim.experiments.run_report import write_run_report
    from fl_sim.experiments.sweep_report import write_sweep_report
    from fl_sim.runs.folder import RunFolder

    if (folder / SWEEP_FILE).exists():
        write_sweep_report(folder)
    else:
        write_run_report(RunFolder(folder))
    print(f"report: {folder / 'report.html'}")

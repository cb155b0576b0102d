"""Internal: the command `fl-sim`. Exit status 0 is done, 1 failed and 2 bad input.

Each command imports what it needs when it runs, so that help and mistakes answer at once.
"""

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import fl_sim
from fl_sim.basics.errors import InputError, RunError, suggestion
from fl_sim.basics.terminal import describe_result, show_log
from fl_sim.config import RawSettings, Settings, dashed, merge, normalize, validate
from fl_sim.settings_files import presets, read_settings

log = logging.getLogger("fl_sim")

_INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def add_settings(self, keys: Sequence[str] = tuple(Settings.model_fields)) -> None:
        group = self.add_argument_group("settings")
        for key in keys:
            field = Settings.model_fields[key]
            switch = field.annotation is bool
            default = f" (default {field.default})" if field.default and not switch else ""
            group.add_argument(
                f"--{dashed(key)}",
                default=argparse.SUPPRESS,
                metavar="true|false" if switch else "VALUE",
                nargs="?" if switch else None,
                const="true" if switch else None,
                help=f"{field.description}{default}",
            )

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        flags = [flag for action in self._actions for flag in action.option_strings]
        for word in words:
            if word == "--":
                break
            if word.startswith("--") and (flag := word.partition("=")[0]) not in flags:
                raise InputError(f"unknown setting '{flag}'. {suggestion(flag, flags)}")
        return self.parse_intermixed_args(words)


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def _flags(arguments: argparse.Namespace) -> RawSettings:
    return normalize(
        {k: v for k, v in vars(arguments).items() if k in Settings.model_fields}, Path.cwd()
    )


def _read_run_settings(
    parser: Parser, words: Sequence[str]
) -> tuple[RawSettings, argparse.Namespace]:
    parser.add_argument(
        "files", nargs="*", metavar="FILE.toml", help=f"or a preset: {', '.join(presets())}"
    )
    parser.add_settings()
    arguments = parser.read(words)
    raw = merge(*(read_settings(name, Path.cwd()) for name in arguments.files), _flags(arguments))
    validate(raw)
    return raw, arguments


def run(parser: Parser, words: Sequence[str]) -> None:
    """Train. Later files override earlier ones, and flags override files."""
    raw, _ = _read_run_settings(parser, words)
    from fl_sim.experiments.runner import Runner

    with Runner() as runner:
        prepared = runner.prepare(raw)
        summary = runner.run(prepared)
    print(describe_result(summary, prepared.plan.settings.out))


def data(parser: Parser, words: Sequence[str]) -> None:
    """Check the data, and show and plot its split."""
    parser.add_argument("--json", action="store_true", help="print the classes and each client's counts")
    raw, arguments = _read_run_settings(parser, words)
    from fl_sim.experiments import data_report
    from fl_sim.runs.planning import resolve
    from fl_sim.runs.splitting import split_data

    split = split_data(resolve(raw))
    for note in split.notes:
        log.warning("%s", note)
    print(json.dumps(data_report.as_json(split)) if arguments.json else data_report.as_text(split))
    if not arguments.json or "out" in raw:
        log.info("plots and images: %s", data_report.write_page(split))


def sweep(parser: Parser, words: Sequence[str]) -> None:
    """Run a grid of settings and seeds, and write its tables and report."""
    parser.add_argument("file", metavar="FILE.toml")
    parser.add_argument("--check", action="store_true", help="validate every cell, and train nothing")
    parser.add_settings()
    arguments = parser.read(words)
    from fl_sim.experiments.grid import read_sweep

    grid = read_sweep(arguments.file, _flags(arguments))
    out = Path(grid.cells[0][1].get("out") or Path.cwd() / "runs" / grid.name)
    from fl_sim.experiments.runner import Runner
    from fl_sim.experiments.sweep import check_sweep, failure, run_sweep

    if arguments.check:
        with Runner() as runner:
            print(f"{len(grid.cells)} cells are valid; {len(check_sweep(grid, out, runner))} are still to run")
        return
    failed = run_sweep(grid, out)
    print(f"{(out / 'table.md').read_text(encoding='utf-8')}\nreport: {out / 'report.html'}")
    if failed:
        raise failure(failed, grid)


def report(parser: Parser, words: Sequence[str]) -> None:
    """Rebuild the tables and plots of a run or a sweep."""
    parser.add_argument("folder", metavar="DIR", type=_path)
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


COMMANDS: dict[str, Callable[[Parser, Sequence[str]], None]] = {
    command.__name__: command for command in (run, data, sweep, report)
}


def _dispatch(words: Sequence[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print(f"usage: fl-sim COMMAND ...\n\n{(fl_sim.__doc__ or '').splitlines()[0]}\n")
        print("\n".join(f"  {name:<10} {command.__doc__}" for name, command in COMMANDS.items()))
        if not words:
            raise InputError("name a command.")
    elif words[0] == "--version":
        print(f"fl-sim {fl_sim.__version__}")
    elif command := COMMANDS.get(words[0]):
        command(
            Parser(prog=f"fl-sim {words[0]}", description=command.__doc__, allow_abbrev=False),
            words[1:],
        )
    else:
        raise InputError(f"unknown command '{words[0]}'. {suggestion(words[0], COMMANDS)}")


def main(words: Sequence[str] | None = None) -> int:
    show_log(sys.stderr, logging.DEBUG if os.environ.get("FL_SIM_DEBUG") else logging.INFO)
    try:
        _dispatch(sys.argv[1:] if words is None else words)
    except (InputError, RunError, OSError) as error:
        log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        log.error("interrupted. The same command resumes.")
        return _INTERRUPTED
    return 0


def console() -> NoReturn:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    sys.exit(main())

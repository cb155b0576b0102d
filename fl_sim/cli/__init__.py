"""Internal: the command `fl-sim`. Exit status 0 is done, 1 failed and 2 bad input.

Each command imports what it needs when it runs, so that help and mistakes answer at once.
"""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import fl_sim
from fl_sim.basics.errors import InputError, RunError, suggestion
from fl_sim.basics.terminal import show_log
from fl_sim.cli.exporting import export, onboard, predict
from fl_sim.cli.federating import provision, serve, site
from fl_sim.cli.parsing import Parser
from fl_sim.cli.training import data, report, run, sweep

log = logging.getLogger("fl_sim")

_INTERRUPTED, _READER_GONE = 130, 141

COMMANDS: dict[str, Callable[[Parser, Sequence[str]], None]] = {
    command.__name__: command
    for command in (run, data, sweep, report, export, predict, onboard, provision, serve, site)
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
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting flushes again
        return _READER_GONE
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail a finished run's printing
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    gc.freeze()  # or Python spends a second on PyTorch's objects before it exits
    sys.exit(status)

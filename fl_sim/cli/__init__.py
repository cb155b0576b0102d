"""Internal: the `fl-sim` command. It exits with 0 when done, 1 on failure and 2 on bad input.

Each command imports what it needs when it runs, so that help and usage errors appear at once.
"""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import click
import typer

import fl_sim
from fl_sim.cli.admin import approve, clean, pin, status, stop
from fl_sim.cli.export import evaluate, export, onboard, predict
from fl_sim.cli.federation import provision, serve, site
from fl_sim.cli.parsing import Action, Command
from fl_sim.cli.training import compare, data, report, run, sweep
from fl_sim.utils.errors import InputError, RunError, suggestion
from fl_sim.utils.forking import allow_forking
from fl_sim.utils.terminal import show_log

log = logging.getLogger("fl_sim")

_INTERRUPTED, _BROKEN_PIPE = 130, 141

EXAMPLES: dict[Action, str] = {
    run: "fl-sim run --data scans/ --partition domain --method fedrep --out run",
    data: "fl-sim data --data scans/ --partition domain",
    compare: "fl-sim compare --data scans/ --partition domain --out comparison",
    sweep: "fl-sim sweep grid.toml --out grid",
    report: "fl-sim report run",
    export: "fl-sim export run --client oslo --out model",
    predict: "fl-sim predict model scan.png more-scans/",
    evaluate: "fl-sim evaluate model --data new-site.csv --subgroups sex,age:50:70 --out check",
    onboard: "fl-sim onboard run --data new-site/ --out model",
    provision: "fl-sim provision --host fl.example.org --port 8443 --sites oslo,bergen --out kits",
    serve: "fl-sim serve kits/server",
    site: "fl-sim site kits/oslo --data /srv/images --policy policy.toml",
    status: "fl-sim status kits/server",
    stop: "fl-sim stop kits/server",
    approve: "fl-sim approve kits/oslo 5f3a9c1e",
    pin: "fl-sim pin kits/oslo bergen=FINGERPRINT tromso=FINGERPRINT",
    clean: "fl-sim clean kits/oslo",
}

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for action, example in EXAMPLES.items():
    app.command(cls=Command, epilog=f"Example: {example}")(action)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Personalized federated learning for Vision Transformers, built on Flower."""
    if version:
        print(f"fl-sim {fl_sim.__version__}")
        raise typer.Exit
    if not context.invoked_subcommand:
        print(context.get_help())
        raise InputError("name a command.")


def _dispatch(words: Sequence[str]) -> None:
    """Run a command without Click's own `main`, which would choose the exit status itself."""
    names = [action.__name__ for action in EXAMPLES]
    if words and not words[0].startswith("-") and words[0] not in names:
        raise InputError(f"unknown command '{words[0]}'. {suggestion(words[0], names)}")
    group = typer.main.get_command(app)
    try:
        with suppress(typer.Exit), group.make_context("fl-sim", list(words)) as context:
            group.invoke(context)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "fl-sim"
        raise InputError(f"{error.format_message().rstrip('.')}. See `{command} --help`.") from None


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, log any error, and return the exit status."""
    show_log(sys.stderr, logging.DEBUG if os.environ.get("FL_SIM_DEBUG") else logging.INFO)
    try:
        _dispatch(sys.argv[1:] if words is None else words)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting flushes again
        return _BROKEN_PIPE
    except (InputError, RunError, OSError) as error:
        log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        log.error("interrupted. The same command resumes.")
        return _INTERRUPTED
    return 0


def console() -> NoReturn:
    """Run as the `fl-sim` program, which owns its process."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail a finished run's printing
        sys.stdout.reconfigure(errors="backslashreplace")
    allow_forking()
    exit_status = main()
    gc.freeze()  # or Python spends a second on PyTorch's objects before it exits
    sys.exit(exit_status)

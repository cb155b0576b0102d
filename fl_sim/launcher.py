"""Internal: defines `fl_sim.run`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_sim.basics.imports import heavy_imports
from fl_sim.engines.base import EngineSlot
from fl_sim.engines.ray import start_early
from fl_sim.settings.fields import Settings, validate
from fl_sim.settings.files import with_presets

if TYPE_CHECKING:
    from fl_sim.runs.folder import RunFolder
    from fl_sim.runs.runner import Runner


def run(**settings: Any) -> dict[str, Any]:
    """Train, or resume, and return the contents of summary.json.

    The keys are those of `fl-sim run`, with underscores; `preset` names presets or TOML files.
    Bad input raises InputError before training starts, and a run that stops raises RunError.
    Progress goes to the logger "fl_sim".
    """
    return launch(validate(with_presets(settings, Path.cwd())))[0]


def launch(settings: Settings) -> tuple[dict[str, Any], str]:
    """The summary, and the run folder."""
    with open_runner(first=settings) as runner:
        prepared = runner.prepare(settings)
        return runner.run(prepared), prepared.plan.settings.out


@contextmanager
def open_runner(first: Settings | None = None) -> Iterator["Runner"]:
    with closing(EngineSlot()) as slot:
        if first:
            start_early(slot, first)
        with heavy_imports():
            from fl_sim.runs.runner import Runner
        yield Runner(slot, _write_report)


def _write_report(folder: "RunFolder") -> None:
    with heavy_imports():
        from fl_sim.reports.run_report import write_run_report
    write_run_report(folder)

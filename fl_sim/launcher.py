"""Internal: the home of `fl_sim.run`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fl_sim.basics.imports import heavy_imports
from fl_sim.config import RawSettings, validate
from fl_sim.engines.ray import RayEngine, cluster_address
from fl_sim.settings_files import with_presets


def run(**settings: Any) -> dict[str, Any]:
    """Train, or resume, and return the contents of summary.json.

    The keys are those of `fl-sim run`, with underscores; `preset` names presets or TOML files.
    Bad input raises InputError before training starts, and a run that stops raises RunError.
    Progress goes to the logger "fl_sim".
    """
    return launch(with_presets(settings, Path.cwd()))[0]


def launch(raw: RawSettings) -> tuple[dict[str, Any], str]:
    """The summary, and the run folder."""
    settings, early = validate(raw), None
    with ExitStack() as stack:
        if settings.engine == "ray" and not settings.federation:
            # Flower's SuperLink starts while this process loads PyTorch and checks the data.
            early = stack.enter_context(closing(RayEngine(cluster_address(settings))))
        with heavy_imports():
            from fl_sim.experiments.runner import Runner

        runner = stack.enter_context(Runner(early))
        prepared = runner.prepare(raw)
        return runner.run(prepared), prepared.plan.settings.out

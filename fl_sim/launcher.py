"""Internal: the home of `fl_sim.run`."""

from pathlib import Path
from typing import Any

from fl_sim.experiments.runner import Runner
from fl_sim.settings_files import with_presets


def run(**settings: Any) -> dict[str, Any]:
    """Train, or resume, and return the contents of summary.json.

    The keys are those of `fl-sim run`, with underscores; `preset` names presets or TOML files.
    Bad input raises InputError before training starts, and a run that stops raises RunError.
    Progress goes to the logger "fl_sim".
    """
    with Runner() as runner:
        return runner.run(runner.prepare(with_presets(settings, Path.cwd())))

"""From the settings that were given to those that a run uses."""

import logging
from pathlib import Path
from typing import Any

from fl_sim.aggregation.registry import aggregators
from fl_sim.methods.registry import methods
from fl_sim.models.factory import model_implied_by
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.releases import FORMER_DEFAULTS, kept_defaults
from fl_sim.settings.fields import Settings, consistent
from fl_sim.settings.identity import default_out


def resolve(given: Settings) -> Settings:
    """With the defaults that depend on other settings filled in."""
    here = str(Path.cwd())
    method = methods.create(given, here)
    defaults = dict(method._defaults)
    if model := model_implied_by(given.weights):
        defaults["model"] = model
    unset = {key: value for key, value in defaults.items() if key not in given.model_fields_set}
    settings = given.model_copy(update=unset)
    method._check(consistent(settings))
    settings = _as_it_began(aggregators.spelt_out(methods.spelt_out(settings), here), given)
    for remark in methods.create(settings)._remarks(given.method_args):
        logging.getLogger("fl_sim").warning("%s", remark)
    return settings.model_copy(update={"out": settings.out or str(default_out(settings))})


def defaults_kept_in(folder: RunFolder) -> dict[str, Any]:
    has_begun = folder.plan_file.exists() and folder.has_progress()
    return kept_defaults(folder.read_plan()) if has_begun else {}


def _as_it_began(settings: Settings, given: Settings) -> Settings:
    """With a method's former defaults, if this command began a run when they held."""
    changed = FORMER_DEFAULTS.get(settings.method, {})
    former = {name: value for name, value in changed.items() if name not in given.method_args}
    then = settings.model_copy(update={"method_args": settings.method_args | former})
    kept = former and defaults_kept_in(RunFolder(Path(then.out or default_out(then))))
    return then if kept == former else settings

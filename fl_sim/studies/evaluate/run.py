"""Running an evaluation, on this machine's images or on real sites."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_sim.io.files import holds_other_things, read_json
from fl_sim.protocol.queries import PutQuery
from fl_sim.protocol.shared_folder import PLOTS
from fl_sim.reports.predictions import MISTAKES, PREDICTIONS_CSV
from fl_sim.reports.score_report import NUMBERS
from fl_sim.settings.fields import EVALUATE_KEYS, RawSettings, validate
from fl_sim.settings.ignored import ignored_by_evaluation
from fl_sim.settings.spelling import dashed
from fl_sim.studies.evaluate.local import score_here
from fl_sim.studies.evaluate.models import GivenModel, evaluation_job, open_models
from fl_sim.studies.evaluate.on_sites import score_on_sites
from fl_sim.studies.evaluate.report import PAGE, write_evaluation
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.seeds import digest
from fl_sim.utils.terminal import show_notes, warn


def run_evaluation(
    given: Sequence[GivenModel], raw: RawSettings, runs: Sequence[Path], put_query: PutQuery
) -> tuple[dict[str, Any], Path]:
    """Score the models, and return the contents of evaluation.json with its folder."""
    for key in raw.keys() - set(EVALUATE_KEYS):
        hint = suggestion(dashed(key), map(dashed, EVALUATE_KEYS))
        raise InputError(f"`{dashed(key)}` is not a setting of an evaluation. {hint}")
    settings = validate(raw)
    if not (raw.get("data") or settings.federation):
        raise InputError("give the labelled images as `data`, or a server's kit as `federation`.")
    if runs and settings.federation:
        raise InputError("--run is for images on this machine. Each site checks its own runs.")
    warn(ignored_by_evaluation(raw, settings))
    models = open_models(given, raw)
    job = evaluation_job(models, raw)
    name = digest(
        [model.about.model_dump(mode="json") for model in models], job.terms(), settings.data
    )
    out = Path(settings.out or Path.cwd() / "runs" / f"evaluation-{name[:6]}")
    _require_own_folder(out)
    if settings.federation:
        outcome = score_on_sites(job, models, put_query)
    else:
        outcome = score_here(job, models, runs, raw)
    for file in (PAGE, PREDICTIONS_CSV, MISTAKES):  # they would be of an earlier evaluation
        (out / file).unlink(missing_ok=True)
    shutil.rmtree(out / PLOTS, ignore_errors=True)
    show_notes(outcome.notes)
    numbers = write_evaluation(out, outcome)
    warn(numbers["warnings"])
    return numbers, out


def _require_own_folder(out: Path) -> None:
    """Refuse a folder that holds anything but an earlier evaluation, which is replaced."""
    if not holds_other_things(out):
        return
    with suppress(InputError, TypeError):
        if "model" in read_json(out / NUMBERS):
            return
    raise InputError(f"{out} exists and is not an evaluation's folder. Choose another `out`.")

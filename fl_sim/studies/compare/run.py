"""From settings to a finished comparison. Repeating it resumes."""

import logging
from pathlib import Path
from typing import Any

import tomli_w

from fl_sim.io.files import holds_other_things, write_text
from fl_sim.io.locks import LOCK_NAME, exclusive
from fl_sim.models.naming import is_own
from fl_sim.models.own_network import is_importable
from fl_sim.protocol.plan import Plan
from fl_sim.runs.execute.executor import Executor
from fl_sim.runs.execute.progress import OnRound, duration
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.settings.identity import default_out
from fl_sim.settings.spelling import underscored
from fl_sim.studies.compare.candidates import candidates
from fl_sim.studies.compare.report import (
    CANDIDATES,
    NUMBERS,
    WINNER,
    read_outcome,
    write_comparison,
)
from fl_sim.studies.compare.time_estimate import seconds_for
from fl_sim.studies.sweep.grid import Cell
from fl_sim.studies.sweep.run import check_sweep, failure, run_cells
from fl_sim.utils.errors import InputError, plural

log = logging.getLogger("fl_sim")


def run_comparison(
    given: RawSettings, executor: Executor, on_round: OnRound | None
) -> tuple[dict[str, Any], Path]:
    out = Path(given.get("out") or _default_out(given))
    if not (out / CANDIDATES).is_dir() and holds_other_things(out, [LOCK_NAME]):
        raise InputError(f"{out} exists and is not a comparison's folder. Choose another `out`.")
    sweep = candidates(given)
    unfinished = check_sweep(sweep, out / CANDIDATES, executor, _require_validation)
    left = seconds_for([one.plan for _, one in unfinished]) if unfinished else []
    if left:
        how_many = f"{len(left)} {plural('candidate', len(left))}"
        log.info("%s to run, which will take about %s", how_many, duration(sum(left)))

    def begin(cell: Cell) -> OnRound | None:
        log.info(
            "about %s left, of which %s for this one", *map(duration, (sum(left), left.pop(0)))
        )
        name = f"{cell.method}, {cell.varied['scope']}"
        return on_round and (lambda record: on_round(record | {"candidate": name}))

    with exclusive(out):
        for name in (WINNER, NUMBERS, "report.html") if unfinished else ():
            (out / name).unlink(missing_ok=True)  # they would answer for other candidates
        failed = run_cells(sweep, unfinished, out / CANDIDATES, executor, begin)
        outcome = read_outcome(out)
        _write_winner(out, next(raw for cell, raw in sweep.cells if cell == outcome.winner.cell))
        numbers = write_comparison(out, outcome)
    if failed:
        raise failure(failed, sweep)
    return numbers, out


def _default_out(given: RawSettings) -> Path:
    settings = validate(given)
    folder = default_out(
        settings.model_copy(update={"method": f"compare {given.get('method', '')}"})
    )
    return folder.with_name(folder.name.replace("--", "-"))


def _require_validation(plan: Plan) -> None:
    if not plan.has_validation:
        raise InputError(
            "compare chooses on validation images, and there are none. Raise `val-fraction`."
        )


def _write_winner(out: Path, raw: RawSettings) -> None:
    """Only the keys that were set, so that the rest suit wherever it is run."""
    written = {
        key: one for key, one in validate(raw).as_written().items() if underscored(key) in raw
    }
    heading = (
        "# The best candidate on validation images. Read report.html before deploying it.\n"
        f"# On real sites: fl-sim run {WINNER} --federation kits/server\n"
    )
    if is_own(model := written.get("model", "")) and not is_importable(model):
        log.warning("%s names a function of this process. To run it, put that in a module.", WINNER)
    write_text(out / WINNER, heading + tomli_w.dumps(written))

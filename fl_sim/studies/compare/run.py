"""Running a comparison, or resuming one that was interrupted."""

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
from fl_sim.studies.compare.time_estimate import estimate_seconds
from fl_sim.studies.sweep.grid import Cell
from fl_sim.studies.sweep.run import check_sweep, failure, run_cells, wants_pages
from fl_sim.utils.errors import InputError, plural

log = logging.getLogger("fl_sim")


def run_comparison(
    given: RawSettings, executor: Executor, on_round: OnRound | None
) -> tuple[dict[str, Any], Path]:
    """Run the candidates, and return the contents of comparison.json with its folder."""
    out = Path(given.get("out") or _default_out(given))
    if not (out / CANDIDATES).is_dir() and holds_other_things(out, [LOCK_NAME]):
        raise InputError(f"{out} exists and is not a comparison's folder. Choose another `out`.")
    sweep = candidates(given)
    unfinished = check_sweep(sweep, out / CANDIDATES, executor, _require_validation)
    left = estimate_seconds([prepared.plan for _, prepared in unfinished])
    if left:
        how_many = f"{len(left)} {plural('candidate', len(left))}"
        log.info("%s to run, which will take about %s", how_many, duration(sum(left)))

    def begin(cell: Cell) -> OnRound | None:
        total = sum(left)
        this_one = left.pop(0)
        log.info("about %s left, of which %s for this one", duration(total), duration(this_one))
        if not on_round:
            return None
        name = f"{cell.method}, {cell.varied['scope']}"
        return lambda record: on_round(record | {"candidate": name})

    with exclusive(out):
        if unfinished:  # any earlier answer was for other candidates
            for name in (WINNER, NUMBERS, "report.html"):
                (out / name).unlink(missing_ok=True)
        failed = run_cells(sweep, unfinished, out / CANDIDATES, executor, begin)
        outcome = read_outcome(out)
        _write_winner(out, next(raw for cell, raw in sweep.cells if cell == outcome.winner.cell))
        numbers = write_comparison(out, outcome, with_page=wants_pages(sweep))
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
    """Write only the settings that were set, so that the defaults suit wherever it is run."""
    written = {
        key: value for key, value in validate(raw).as_written().items() if underscored(key) in raw
    }
    heading = (
        "# The best candidate on validation images. Read report.html before deploying it.\n"
        f"# On real sites: fl-sim run {WINNER} --federation kits/server\n"
    )
    model = written.get("model", "")
    if is_own(model) and not is_importable(model):
        log.warning("%s names a function of this process. To run it, put that in a module.", WINNER)
    write_text(out / WINNER, heading + tomli_w.dumps(written))

"""Internal: defines `fl_sim.run`, `fl_sim.sweep`, `fl_sim.compare` and `fl_sim.evaluate`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_sim.engines.base import EngineSlot
from fl_sim.engines.ray import start_early
from fl_sim.settings.fields import RawSettings, Settings, validate
from fl_sim.settings.files import with_presets
from fl_sim.utils.errors import InputError, RunError, StopRequest
from fl_sim.utils.imports import collector_paused, heavy_imports

if TYPE_CHECKING:
    from fl_sim.io.tensors import Tensors
    from fl_sim.protocol.job import Job
    from fl_sim.protocol.messages import SiteInfo
    from fl_sim.protocol.queries import Query
    from fl_sim.runs.execute.executor import Executor
    from fl_sim.runs.execute.lifecycle import Reporter
    from fl_sim.runs.execute.progress import OnRound
    from fl_sim.runs.folder import RunFolder
    from fl_sim.studies.evaluate.models import GivenModel


def run(*, on_round: "OnRound | None" = None, **settings: Any) -> dict[str, Any]:
    """Train a run, or resume it if its folder `out` already holds it.

    Progress goes to the logger "fl_sim".

    Args:
        on_round: A function that is called with each committed round's record.
        **settings: The settings of `fl-sim run`, with underscores in their names. `preset` names
            presets or TOML files to start from. `data` may also be a Dataset, or a mapping of
            clients' names to Datasets. `model` may also be a function that builds a network from
            the number of classes.

    Returns:
        The contents of the run's summary.json.

    Raises:
        InputError: If the settings or the data are wrong. It is raised before training starts.
        RunError: If the run stops before its end. The same call resumes it.
    """
    return launch(validate(_from_python(settings, on_round)), on_round)[0]


def sweep(
    file: str | os.PathLike[str] | None = None,
    *,
    grid: Mapping[str, Any] | None = None,
    search: Mapping[str, Any] | None = None,
    methods: Mapping[Any, Any] | None = None,
    baseline: str | type | None = None,
    redo: bool = False,
    on_round: "OnRound | None" = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Run a grid of settings and seeds, as `fl-sim sweep` does.

    Args:
        file: A sweep file. The next four arguments replace its parts of the same names.
        grid: The values to run, by setting. A method or an aggregator may be a class.
        search: The values to choose among on validation images, by setting.
        methods: Each method's own settings, by its name in the grid.
        baseline: The method that the others are compared with.
        redo: Whether to run again the cells whose code, settings or data have changed.
        on_round: A function that is called with each committed round's record, which also has
            its `cell`, `method` and `seed`.
        **settings: The settings of `run`, for every cell.

    Returns:
        The rows of table.csv as flat dictionaries, which `pandas.DataFrame` takes.

    Raises:
        InputError: If any cell's settings or data are wrong. It is raised before training starts.
        RunError: If a cell fails, once the others have run. The same call retries it.
    """
    from fl_sim.studies.sweep.grid import Cell, sweep_of

    def begin(cell: Cell) -> "OnRound | None":
        about = {"cell": cell.label, "method": cell.method, "seed": cell.seed}
        return (lambda record: on_round(record | about)) if on_round else None

    given = _from_python(settings, on_round)
    tables = {"grid": grid, "search": search, "methods": methods, "baseline": baseline}
    cells = sweep_of(os.fspath(file) if file else None, tables, given)
    with open_executor() as executor:
        from fl_sim.studies.sweep.report import read_rows
        from fl_sim.studies.sweep.run import check_sweep, failure, run_cells

        unfinished = check_sweep(cells, cells.out, executor, redo=redo)
        failed = run_cells(cells, unfinished, cells.out, executor, begin)
    if failed:
        raise failure(failed, cells)
    return read_rows(cells.out)


def compare(*, on_round: "OnRound | None" = None, **settings: Any) -> dict[str, Any]:
    """Compare a few federated methods with training alone and pooled, as `fl-sim compare` does.

    Args:
        on_round: A function that is called with each committed round's record, which also names its
            `candidate`.
        **settings: The settings, as `run` takes them.

    Returns:
        The contents of comparison.json.

    Raises:
        InputError: If the settings or the data are wrong.
        RunError: If the comparison stops before its end. The same call resumes it.
    """
    return launch_comparison(_from_python(settings, on_round), on_round)[0]


def evaluate(
    model: "GivenModel",
    other: "GivenModel | None" = None,
    *,
    run: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    **settings: Any,
) -> dict[str, Any]:
    """Score an exported model on labelled data, or compare two, as `fl-sim evaluate` does.

    Args:
        model: An export's folder, or the model that `fl_sim.load` returned.
        other: A second model, to compare on the same patients.
        run: The folders of the runs that trained them, or a site's kit or state, if they are not
            found by themselves. Those runs' training and validation patients are left out.
        **settings: `data` or `federation`, and the other settings of `fl-sim evaluate`, with
            underscores in their names. `data` may also be a Dataset, or a mapping of them.

    Returns:
        The contents of evaluation.json.

    Raises:
        InputError: If a model, the settings or the data are wrong, or a site refuses.
        RunError: If a site cannot be reached, or a file cannot be written.
    """
    folders = [run] if isinstance(run, str | os.PathLike) else run
    runs = [Path(folder).expanduser().absolute() for folder in folders]
    models = [model] if other is None else [model, other]
    return launch_evaluation(models, _from_python(settings, None), runs)[0]


def _from_python(settings: dict[str, Any], on_round: object) -> RawSettings:
    """Read any presets, and replace a Dataset or a model function with a name for it."""
    if on_round is not None and not callable(on_round):
        raise InputError("`on_round` should be a function that takes a round's record.")
    objects = {
        key: settings[key]
        for key in ("data", "model")
        if not isinstance(settings.get(key), str | os.PathLike | None)
    }
    raw = with_presets(settings | dict.fromkeys(objects), Path.cwd())
    if "model" in objects:
        with heavy_imports():
            from fl_sim.models import own_network
        raw["model"] = own_network.register(objects["model"])
        if not own_network.is_importable(raw["model"]) and "engine" not in raw:
            logging.getLogger("fl_sim").info("only this process has the model: running inline")
            raw["engine"] = "inline"
    if "data" in objects:
        checked = validate(raw)
        if checked.federation:
            raise InputError("real sites hold their own images. Give the Dataset to fl_sim.Site.")
        with heavy_imports():
            from fl_sim.data.sources.torch_datasets import stored_for_simulation
        raw |= stored_for_simulation(objects["data"], checked)
    return raw


def launch(
    settings: Settings, on_round: "OnRound | None" = None
) -> tuple[dict[str, Any], Settings]:
    """Do one run, and return its summary and its resolved settings."""

    def watch(record: dict[str, Any]) -> None:
        _report_writer()  # its libraries load while the workers go on
        if on_round:
            on_round(record)

    with open_executor(first=settings) as executor:
        prepared = executor.prepare(settings)
        return executor.run(prepared, watch), prepared.plan.settings


def launch_comparison(
    given: RawSettings, on_round: "OnRound | None" = None
) -> tuple[dict[str, Any], Path]:
    """Run a comparison, and return the contents of comparison.json and its folder."""
    validate(given)
    with open_executor() as executor:
        from fl_sim.studies.compare.run import run_comparison

        return run_comparison(given, executor, on_round)


def launch_evaluation(
    models: Sequence["GivenModel"], given: RawSettings, runs: Sequence[Path]
) -> tuple[dict[str, Any], Path]:
    """Run an evaluation, and return the contents of evaluation.json and its folder."""
    validate(given)
    with heavy_imports():
        from fl_sim.studies.evaluate.run import run_evaluation
    return run_evaluation(models, given, runs, put_query)


def put_query(kind: str, job: "Job", query: "Query", tensors: "Tensors") -> dict[str, "SiteInfo"]:
    """Put one query to real sites, on an engine of its own."""
    with open_executor() as executor:
        return executor.put_query(kind, job, query, tensors)


@contextmanager
def open_executor(first: Settings | None = None) -> Iterator["Executor"]:
    """Yield an Executor, and close its engine afterwards.

    If the `first` run's settings are known, its engine starts while PyTorch is imported.
    """
    with closing(EngineSlot()) as slot:
        if first:
            start_early(slot, first)
        with heavy_imports():
            from fl_sim.runs.execute.executor import Executor
        try:
            yield Executor(slot, _write_report)
        except StopRequest:
            raise RunError("stopped by `fl-sim stop`. The same command resumes.") from None


def _write_report(folder: "RunFolder") -> None:
    with collector_paused():
        _report_writer()(folder)


def _report_writer() -> "Reporter":
    with heavy_imports():
        from fl_sim.reports.run_report import write_run_outputs
    return write_run_outputs

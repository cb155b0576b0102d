"""The commands that train, and those that inspect data and results."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from fl_sim.cli.parsing import path_argument, with_settings
from fl_sim.settings.fields import RawSettings, Settings, setting_info, validate
from fl_sim.settings.files import presets, read_settings
from fl_sim.settings.identity import default_out
from fl_sim.settings.ignored import ignored_by_runs, ignored_by_split
from fl_sim.settings.layers import merge
from fl_sim.settings.metadata import DATA, SPLIT
from fl_sim.utils.errors import InputError
from fl_sim.utils.imports import heavy_imports
from fl_sim.utils.terminal import printable, show_notes, warn

log = logging.getLogger("fl_sim")

Files = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE.toml ...", help=f"or a preset: {', '.join(presets())}"),
]


def _merged(files: list[str] | None, given: RawSettings) -> RawSettings:
    return merge(*(read_settings(name, Path.cwd()) for name in files or ()), given)


@with_settings()
def run(given: RawSettings, files: Files = None) -> None:
    """Train. Later files override earlier ones, and flags override files."""
    settings = validate(_merged(files, given))
    warn(ignored_by_runs(given, [settings]))
    from fl_sim.launcher import launch

    summary, resolved = launch(settings)
    from fl_sim.runs.results.printing import describe_result

    print(describe_result(summary, resolved))


def _resolved_for_data(given: Settings) -> Settings:
    """Resolve the settings, importing PyTorch only if a method or model could change the split."""
    other_keys = {
        key for key in given.model_fields_set if setting_info(key).group not in (DATA, SPLIT)
    }
    has_run = given.out and Path(given.out, "run.json").exists()
    if has_run or other_keys - {"seed", "image_size", "out", "epsilon"}:
        with heavy_imports():
            from fl_sim.runs.plan.defaults import resolve
        return resolve(given)
    from fl_sim.tasks.registry import task_for

    task = task_for(given)
    task.check_settings(given.model_copy(update=task.default_settings()))
    out = given.out or str(default_out(given.model_copy(update={"method": "data"})))
    return given.model_copy(
        update={"out": out, "dicom_decoding": given.dicom_decoding or "standard"}
    )


@with_settings()
def data(
    given: RawSettings,
    files: Files = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="print the classes and each client's counts")
    ] = False,
) -> None:
    """Check the data and show its split or, with --federation, what real sites have."""
    settings = validate(_merged(files, given))
    if settings.federation:
        _survey_sites(settings, as_json)
        return
    warn(ignored_by_split(given, settings))
    from fl_sim.reports import data_report
    from fl_sim.runs.plan.splitting import split_data

    split = split_data(_resolved_for_data(settings))
    # The page is written first, since a reader such as `head` may cut the printing off.
    page = data_report.write_page(split) if settings.out or not as_json else None
    show_notes(split.notes)
    warn(data_report.all_warnings(split))
    print(json.dumps(data_report.as_json(split)) if as_json else data_report.as_text(split))
    if page:
        log.info("plots and images: %s", page)


def _survey_sites(settings: Settings, as_json: bool) -> None:
    from fl_sim.launcher import put_query
    from fl_sim.reports import data_report
    from fl_sim.studies.cohorts import survey_sites

    if "data" in settings.model_fields_set:
        warn(["--data is ignored, since real sites read their own data."])
    cohorts, warnings = survey_sites(settings, put_query)
    out = Path(settings.out or Path.cwd() / "runs" / "data-of-sites")
    page = None
    if settings.out or not as_json:
        page = data_report.write_sites_page(out, cohorts, warnings)
    warn(warnings)
    numbers = data_report.sites_as_json(cohorts, warnings)
    print(json.dumps(numbers) if as_json else data_report.sites_as_text(cohorts))
    if page:
        log.info("plots: %s", page)


@with_settings()
def sweep(
    given: RawSettings,
    file: Annotated[str, typer.Argument(metavar="FILE.toml", help="settings, and a grid of them")],
    check: Annotated[
        bool, typer.Option("--check", help="validate every cell, and train nothing")
    ] = False,
    redo: Annotated[
        bool, typer.Option("--redo", help="run again the cells whose code or settings have changed")
    ] = False,
) -> None:
    """Run a grid of settings and seeds, and write its tables and report."""
    from fl_sim.launcher import open_executor
    from fl_sim.studies.sweep.grid import read_sweep

    grid = read_sweep(file, given)
    out = grid.out
    with open_executor() as executor:
        from fl_sim.runs.results.printing import report_line
        from fl_sim.studies.sweep.run import check_sweep, failure, run_cells, wants_pages

        unfinished = check_sweep(grid, out, executor, flags=given, redo=redo)
        if check:
            print(f"{len(grid.cells)} cells are valid; {len(unfinished)} are still to run")
            return
        failed = run_cells(grid, unfinished, out, executor)
    print((out / "table.md").read_text(encoding="utf-8"))
    print(report_line(out, wants_pages(grid)))
    if failed:
        raise failure(failed, grid)


@with_settings(
    [key for key in Settings.model_fields if key not in ("scope", "target", "server_data", "fold")]
)
def compare(given: RawSettings, files: Files = None) -> None:
    """Compare a few federated methods with training alone and on pooled data, and pick one."""
    from fl_sim.launcher import launch_comparison
    from fl_sim.studies.compare.files import FEDERATED, WINNER

    raw = _merged(files, given)
    # It tries several methods, so a flag is not called ignored because of the given one.
    warn(ignored_by_runs(given, [validate(raw | {"method": "fedavg"})]))
    comparison, out = launch_comparison(raw)
    from fl_sim.runs.results.printing import report_line

    lines = [
        *comparison["summary"],
        *comparison["answer"],
        *(f"Warning: {text}" for text in comparison["warnings"]),
    ]
    print(printable("\n\n".join(lines)))
    has_other = comparison["decision"] == "federate" and (out / FEDERATED).exists()
    print(f"\nsettings: {out / (FEDERATED if has_other else WINNER)}")
    print(report_line(out, validate(raw).report))


def report(
    folder: Annotated[
        Path, path_argument("DIR", "a run's, a sweep's or a comparison's folder, or a site's kit")
    ],
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="one of a site's runs; by default its latest")
    ] = None,
) -> None:
    """Rebuild the report of a run, a sweep or a comparison, or write a site's own."""
    from fl_sim.reports.run_report import write_run_report
    from fl_sim.reports.site_report import write_site_pages
    from fl_sim.runs.folder import RunFolder
    from fl_sim.site.state import site_state_in
    from fl_sim.studies.compare.files import CANDIDATES
    from fl_sim.studies.compare.report import read_outcome, write_comparison
    from fl_sim.studies.sweep.report import write_missing_run_reports, write_sweep_report
    from fl_sim.studies.sweep.results import SWEEP_FILE

    state = site_state_in(folder)
    if state:
        print(f"report: {write_site_pages(state, run)}")
        return
    if run is not None:
        raise InputError(f"--run is for a site's runs, and {folder} holds no site's state.")
    if (folder / CANDIDATES / SWEEP_FILE).exists():
        write_missing_run_reports(folder / CANDIDATES)
        if not (folder / CANDIDATES / "report.html").exists():
            write_sweep_report(folder / CANDIDATES)
        write_comparison(folder, read_outcome(folder))
    elif (folder / SWEEP_FILE).exists():
        write_missing_run_reports(folder)
        write_sweep_report(folder)
    else:
        write_run_report(RunFolder(folder))
    print(f"report: {folder / 'report.html'}")

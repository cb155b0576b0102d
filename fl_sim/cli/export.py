"""The commands that make and use standalone models."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from fl_sim.cli.parsing import path_argument, path_option, with_settings
from fl_sim.io.files import require_unused
from fl_sim.io.text import csv_text
from fl_sim.settings.fields import EVALUATE_KEYS, RawSettings, keys_where, validate
from fl_sim.settings.values import as_number
from fl_sim.utils.errors import InputError
from fl_sim.utils.imports import heavy_imports
from fl_sim.utils.terminal import printable

log = logging.getLogger("fl_sim")


def _percent(text: str) -> float:
    """Parse a percentage. A number up to 1 is a fraction, since nobody wants 1% sensitivity."""
    number = as_number(text.strip().removesuffix("%").replace(",", ".")) or 0
    if not 0 < number <= 100:
        raise InputError(f"--sensitivity {text} should be a percentage, such as 90.")
    return round(100 * number, 9) if number <= 1 and "%" not in text else number


def export(
    source: Annotated[Path, path_argument("RUN", "a run folder, or a site's kit or state")],
    out: Annotated[Path, path_option("a new folder for the model")],
    client: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="whose model; by default the shared one, or A2XP's mixer"
        ),
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="one of a site's runs; by default its latest")
    ] = None,
    sensitivity: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            parser=_percent,
            help="set the threshold that has this sensitivity on validation images",
        ),
    ] = None,
    positive: Annotated[
        str | None,
        typer.Option(
            metavar="CLASSES", help="those that --sensitivity is for; by default the run's"
        ),
    ] = None,
    recalibrate: Annotated[
        bool, typer.Option("--recalibrate", help="fit the probabilities to the validation images")
    ] = False,
    onnx: Annotated[bool, typer.Option("--onnx", help="also write model.onnx")] = False,
) -> None:
    """Write one client's standalone model, with its model card."""
    require_unused(out)
    if positive is not None and sensitivity is None:
        raise InputError("--positive sets a threshold only with --sensitivity, such as 90.")
    from fl_sim.export import exporting, onnx_file, results

    if onnx:
        onnx_file.require_onnx()
    request = results.ExportRequest(sensitivity, positive, recalibrate)
    model = exporting.export_model(source, client, run, request)
    model.save(out, onnx)
    log.info("exported round %d of the run %s", model.round, model.run)
    if model.positive:
        log.info("it calls '%s' from a probability of %.4g up", model.positive, model.threshold)
    print(f"model: {out}")


@with_settings(["device", "skip_unreadable"])
def predict(
    given: RawSettings,
    folder: Annotated[Path, path_argument("DIR", "an exported model")],
    images: Annotated[
        list[str],
        typer.Argument(metavar="IMAGE ...", help="an image or a volume, or a folder of them"),
    ],
    expert_weights: Annotated[
        bool, typer.Option("--expert-weights", help="add each expert's weight (A2XP mixers only)")
    ] = False,
    image_weights: Annotated[
        bool,
        typer.Option("--image-weights", help="give each image of a bag a row, with its weight"),
    ] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="add each class's probability")
    ] = False,
    out: Annotated[
        Path | None, path_option("a new folder for the masks (segmentation only)")
    ] = None,
) -> None:
    """Classify or segment images with an exported model, and print CSV."""
    settings = validate(given)
    with heavy_imports():
        from fl_sim.export import predicting, standalone

    model = standalone.load(folder)
    request = predicting.Request(
        settings.device, expert_weights, image_weights, probabilities, settings.skip_unreadable, out
    )
    rows = predicting.predict(model, images, request)
    sys.stdout.write(printable(csv_text(rows)))


@with_settings(EVALUATE_KEYS)
def evaluate(
    given: RawSettings,
    model: Annotated[Path, path_argument("MODEL", "an exported model")],
    other: Annotated[Path | None, path_argument("[OTHER]", "a second one, to compare")] = None,
    run: Annotated[
        list[Path] | None,
        path_option("a run's folder or a site's kit, to leave out its training patients"),
    ] = None,
) -> None:
    """Score an exported model on labelled data, here or on real sites, or compare two."""
    from fl_sim.launcher import launch_evaluation

    numbers, out = launch_evaluation([model, other] if other else [model], given, run or [])
    print(printable("\n".join(numbers["summary"])))
    print(f"report: {out / 'report.html'}" if validate(given).report else f"scores: {out}")


@with_settings(keys_where(lambda info: info.onboard or info.site), required=("data", "out"))
def onboard(
    given: RawSettings, source: Annotated[Path, path_argument("RUN", "a run folder")]
) -> None:
    """Personalize a finished run for a new site."""
    from fl_sim.export import onboarding
    from fl_sim.runs.folder import RunFolder
    from fl_sim.tasks.registry import task_for

    run = RunFolder(source)
    summary = onboarding.onboard(run, given)
    metric = task_for(run.read_plan().settings).headline
    before = metric.text(summary[f"{metric.name}_before"])
    after = metric.text(summary[f"{metric.name}_after"])
    images = summary["n_test"]
    print(f"{metric.words} on the site's {images} test images: {before} before, {after} after")
    print(f"model: {given['out']}")

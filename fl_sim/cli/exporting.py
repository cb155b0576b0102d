"""The commands that make and use standalone models."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from fl_sim.basics.files import require_unused
from fl_sim.basics.text_files import csv_text
from fl_sim.cli.parsing import path_argument, path_option, with_settings
from fl_sim.settings.fields import RawSettings, keys_where, validate


def export(
    source: Annotated[Path, path_argument("RUN", "a run folder, or a site's kit or state")],
    out: Annotated[Path, path_option("a new folder for the model")],
    client: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="without it: the shared model, or A2XP's mixer"),
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="one of a site's runs; by default its latest")
    ] = None,
) -> None:
    """Write one client's standalone model."""
    require_unused(out)
    from fl_sim.export.exporting import export_model

    (model := export_model(source, client, run)).save(out)
    logging.getLogger("fl_sim").info("exported round %d of the run %s", model.round, model.run)
    print(f"model: {out}")


@with_settings(["device"])
def predict(
    given: RawSettings,
    folder: Annotated[Path, path_argument("DIR", "an exported model")],
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE ...", help="an image file, or a folder of them")
    ],
    expert_weights: Annotated[
        bool, typer.Option("--expert-weights", help="of an A2XP mixer: a column for each expert")
    ] = False,
) -> None:
    """Classify images with an exported model, and print CSV."""
    device = validate(given).device
    from fl_sim.export import predicting, standalone

    rows = predicting.predict(standalone.load(folder), images, device, expert_weights)
    sys.stdout.write(csv_text(rows))


@with_settings(keys_where(lambda tags: tags.onboard or tags.site), required=("data", "out"))
def onboard(
    given: RawSettings, source: Annotated[Path, path_argument("RUN", "a run folder")]
) -> None:
    """Personalize a finished run for a new site."""
    from fl_sim.export import onboarding
    from fl_sim.runs.folder import RunFolder

    summary = onboarding.onboard(RunFolder(source), given)
    print(
        f"accuracy on the site's {summary['n_test']} test images: "
        f"{summary['accuracy_before']:.1f}% "
        f"before, {summary['accuracy_after']:.1f}% after\nmodel: {given['out']}"
    )

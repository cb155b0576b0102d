"""The commands that make and use standalone models."""

import logging
import sys
from collections.abc import Sequence

from fl_sim.basics.files import require_unused
from fl_sim.basics.text_files import csv_text
from fl_sim.cli.parsing import Parser, absolute_path, given_settings
from fl_sim.config import validate

_ONBOARD_KEYS = (
    *("data", "out", "rounds", "local_epochs", "lr", "batch_size", "test_fraction", "min_samples"),
    *("data_root", "cache_dir", "bit_depth", "device", "threads"),
)


def export(parser: Parser, words: Sequence[str]) -> None:
    """Write one client's standalone model."""
    parser.add_argument(
        "source", metavar="RUN", type=absolute_path, help="a run folder, or a site's kit or state"
    )
    parser.add_argument(
        "--client", metavar="NAME", help="without it: the shared model, or A2XP's mixer"
    )
    parser.add_argument("--run", metavar="ID", help="one of a site's runs; by default its latest")
    parser.add_argument("--out", metavar="DIR", type=absolute_path, required=True)
    arguments = parser.read(words)
    require_unused(arguments.out)
    from fl_sim.exports.exporting import export_model

    model = export_model(arguments.source, arguments.client, arguments.run)
    model.save(arguments.out)
    logging.getLogger("fl_sim").info("exported round %d of the run %s", model.round, model.run)
    print(f"model: {arguments.out}")


def predict(parser: Parser, words: Sequence[str]) -> None:
    """Classify images with an exported model, and print CSV."""
    parser.add_argument("folder", metavar="DIR", type=absolute_path)
    parser.add_argument(
        "images", metavar="IMAGE", nargs="+", help="an image file, or a folder of them"
    )
    parser.add_settings(["device"])
    arguments = parser.read(words)
    device = validate(given_settings(arguments)).device
    from fl_sim.exports import predicting, standalone

    rows = predicting.predict(standalone.load(arguments.folder), arguments.images, device)
    sys.stdout.write(csv_text([("path", "label", "confidence"), *rows]))


def onboard(parser: Parser, words: Sequence[str]) -> None:
    """Personalize a finished run for a new site."""
    parser.add_argument("source", metavar="RUN", type=absolute_path)
    parser.add_settings(_ONBOARD_KEYS, required=("data", "out"), defaults=False)
    arguments = parser.read(words)
    from fl_sim.exports import onboarding
    from fl_sim.runs.folder import RunFolder

    summary = onboarding.onboard(RunFolder(arguments.source), given := given_settings(arguments))
    print(
        f"accuracy on the site's {summary['n_test']} test images: "
        f"{summary['accuracy_before']:.1f}% "
        f"before, {summary['accuracy_after']:.1f}% after\nmodel: {given['out']}"
    )

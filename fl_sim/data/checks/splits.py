"""Things about a split that do not stop training, but that its results depend on."""

from collections.abc import Mapping, Sequence

import numpy as np

from fl_sim.data.checks.pixels import FEWEST_GREY_LEVELS, typical_span
from fl_sim.data.selections import ClientData
from fl_sim.protocol.plan import SERVER
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing


def find_missing_classes(
    clients: dict[str, ClientData], classes: Sequence[str]
) -> dict[str, list[str]]:
    """By client, the classes that it has no training image of."""
    missing = {
        name: [
            classes[label]
            for label in np.setdiff1d(range(len(classes)), data["train"].of_each_class(classes)[1])
        ]
        for name, data in clients.items()
        if name != SERVER
    }
    return {name: lacking for name, lacking in missing.items() if lacking}


def about_clients(clients: Mapping[str, ClientData]) -> list[Diagnostic]:
    found = []
    if untested := [name for name, data in clients.items() if not len(data["test"])]:
        text = f"these clients have no test images, and get no accuracy: {listing(untested)}."
        found.append(Diagnostic.warning("no-test-images", text))
    return found + about_grey_levels({name: grey_span(data) for name, data in clients.items()})


def grey_span(data: ClientData) -> int:
    return typical_span(data["train"].cache.pixels, data["train"].indices)


def about_grey_levels(spans: Mapping[str, int]) -> list[Diagnostic]:
    flat = [name for name, span in spans.items() if span < FEWEST_GREY_LEVELS]
    if not flat:
        return []
    text = (
        f"the images of {listing(flat)} typically span under {FEWEST_GREY_LEVELS} of the 256 grey "
        "levels, so little can be learned from them. If they are DICOM or 16-bit, set `window` "
        "to the centre and width of the values that matter."
    )
    return [Diagnostic.warning("few-grey-levels", text)]

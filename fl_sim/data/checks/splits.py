"""Checks of the clients' splits, for problems that affect results and do not stop training."""

from collections.abc import Mapping, Sequence

import numpy as np

from fl_sim.data.checks.pixels import MIN_GREY_LEVELS, typical_span
from fl_sim.data.selections import ClientData
from fl_sim.protocol.plan import SERVER
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing


def find_missing_classes(
    clients: dict[str, ClientData], classes: Sequence[str]
) -> dict[str, list[str]]:
    """List, for each client that lacks any, the classes that it has no training image of."""
    missing = {}
    for name, data in clients.items():
        if name == SERVER:
            continue
        _, present = data["train"].of_each_class(classes)
        absent = np.setdiff1d(range(len(classes)), present)
        if len(absent):
            missing[name] = [classes[label] for label in absent]
    return missing


def diagnose_clients(clients: Mapping[str, ClientData]) -> list[Diagnostic]:
    """Warn of clients that have no test images, or whose images have little contrast."""
    diagnostics = []
    untested = [name for name, data in clients.items() if not len(data["test"])]
    if untested:
        text = f"these clients have no test images, and get no accuracy: {listing(untested)}."
        diagnostics.append(Diagnostic.warning("no-test-images", text))
    spans = {name: grey_span(data) for name, data in clients.items()}
    return diagnostics + diagnose_grey_levels(spans)


def grey_span(data: ClientData) -> int:
    return typical_span(data["train"].cache.pixels, data["train"].indices)


def diagnose_grey_levels(spans: Mapping[str, int]) -> list[Diagnostic]:
    """Warn of the clients whose `grey_span` is small."""
    flat = [name for name, span in spans.items() if span < MIN_GREY_LEVELS]
    if not flat:
        return []
    text = (
        f"the images of {listing(flat)} typically span under {MIN_GREY_LEVELS} of the 256 grey "
        "levels, so little can be learned from them. If they are DICOM or 16-bit, set `window` "
        "to the centre and width of the values that matter."
    )
    return [Diagnostic.warning("few-grey-levels", text)]

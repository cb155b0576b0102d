"""Things about a split that do not stop training, but that its results depend on."""

from collections.abc import Mapping, Sequence

import numpy as np

from fl_sim.basics.errors import listing
from fl_sim.data.checks.pixels import FEWEST_GREY_LEVELS, typical_span
from fl_sim.data.selections import ClientData
from fl_sim.protocol.plan import SERVER


def find_duplicates(clients: dict[str, ClientData]) -> list[str]:
    """One line for each image that stands in more than one split or client."""
    held = [
        (name, split, one)
        for name, data in clients.items()
        for split, one in data.items()
        if len(one)
    ]
    digests = np.concatenate([one.cache.digests[one.indices] for _, _, one in held])
    indices = np.concatenate([one.indices for _, _, one in held])
    places = np.repeat(np.arange(len(held)), [len(one) for _, _, one in held])
    _, image, counts = np.unique(digests, return_inverse=True, return_counts=True)
    copies: dict[int, dict[int, str]] = {}
    for position in np.flatnonzero(counts[image] > 1):
        name, split, selection = held[places[position]]
        where = f"{selection.cache.describe(indices[position])} ({name or 'server'}, {split})"
        copies.setdefault(image[position], {}).setdefault(places[position], where)
    return sorted(listing(found.values(), most=4) for found in copies.values() if len(found) > 1)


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


def warnings_about(clients: dict[str, ClientData]) -> list[str]:
    warnings = []
    if duplicates := find_duplicates(clients):
        warnings.append(
            f"{len(duplicates)} {'image has' if len(duplicates) == 1 else 'images have'} "
            "duplicates in other splits or clients, which inflates accuracy. "
            "`fl-sim data` lists them."
        )
    if untested := [
        name for name, data in clients.items() if name != SERVER and not len(data["test"])
    ]:
        warnings.append(
            f"these clients have no test images, and get no accuracy: {listing(untested)}."
        )
    spans = {name: grey_span(data) for name, data in clients.items() if name != SERVER}
    return warnings + about_grey_levels(spans)


def grey_span(data: ClientData) -> int:
    return typical_span(data["train"].cache.pixels, data["train"].indices)


def about_grey_levels(spans: Mapping[str, int]) -> list[str]:
    flat = [name for name, span in spans.items() if span < FEWEST_GREY_LEVELS]
    return [
        f"the images of {listing(flat)} typically span under {FEWEST_GREY_LEVELS} of the 256 grey "
        "levels, so little can be learned from them. If they are DICOM or 16-bit, set `window` "
        "to the centre and width of the values that matter."
    ] * bool(flat)

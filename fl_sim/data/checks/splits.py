"""Checks of the clients' splits, for problems that affect results and do not stop training."""

from collections.abc import Mapping, Sequence

import numpy as np

from fl_sim.data.checks.pixels import MIN_GREY_LEVELS, typical_span
from fl_sim.data.partitions.samples import TEST, TRAIN, UNDECIDED, VAL, Samples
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


def diagnose_earlier_split(
    samples: Samples, earlier: np.ndarray | None, target: np.ndarray
) -> list[Diagnostic]:
    """Say how far a run keeps the split of the model that it starts from.

    `earlier` has the split that each image was in, and `target` the target domain's images.
    """
    if earlier is None:
        text = (
            "it is not known which patients trained the model in `init-from`, so some may now be "
            "test patients, which inflates the scores. Only a simulation's own folder records that."
        )
        return [Diagnostic.warning("unknown-earlier-split", text)]
    is_earlier = earlier != UNDECIDED
    text = (
        f"{is_earlier.sum():,} images are of the earlier run's patients, who keep their split, and "
        f"{(~is_earlier).sum():,} are new."
    )
    diagnostics = [Diagnostic.note("earlier-split", text)]
    moved = (is_earlier & (samples.splits != UNDECIDED) & (samples.splits != earlier)).sum()
    # An earlier run draws its validation patients from those that the data calls train.
    moved -= ((samples.splits == TRAIN) & np.isin(earlier, (VAL, TEST))).sum()
    if moved:
        text = (
            f"the data gives {moved:,} images another split than they had. They keep the earlier."
        )
        diagnostics.append(Diagnostic.note("moved-patients", text))
    seen = np.isin(earlier[target], (TRAIN, VAL)).sum()
    if seen:
        text = f"the earlier model has seen {seen:,} images of the target, so it is not unseen."
        diagnostics.append(Diagnostic.warning("seen-target", text))
    return diagnostics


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

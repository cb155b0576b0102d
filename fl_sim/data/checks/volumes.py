"""Checks of how a set's volumes were scaled."""

from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing


def diagnose_volumes(
    paths: list[str], traits: list[ImageTraits], says_ct: bool, settings: Settings
) -> list[Diagnostic]:
    """Say how volumes were scaled, and warn if not all alike. `says_ct` is from dataset.json."""
    volumes = {path: one for path, one in zip(paths, traits, strict=True) if one.grid}
    by_channels = {one.channels: path for path, one in volumes.items()}
    if len(by_channels) > 1:
        counts = listing(f"{path} has {channels}" for channels, path in by_channels.items())
        raise InputError(f"the volumes differ in their number of channels: {counts}.")
    others = [path for path, one in volumes.items() if not one.windowed]
    if others and (says_ct or len(others) < len(volumes)):
        text = (
            f"{len(others):,} of the {len(volumes):,} volumes were not recognized as CT, and are "
            f"scaled by their percentiles: {listing(others, most=3)}. If they are CT, set `window`."
        )
        return [Diagnostic.warning("mixed-scaling", text, window="40,400")]
    if len(others) < len(volumes) and not settings.window:
        text = "the volumes are CT, and get the soft-tissue window. For another, set `window`."
        return [Diagnostic.note("default-window", text)]
    return []

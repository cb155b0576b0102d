"""Checks of how a set's volumes were scaled and sliced."""

from collections.abc import Iterator, Sequence

import numpy as np

from fl_sim.data.checks.pixels import MAX_MASK_VALUES, ImageTraits
from fl_sim.data.decoding.volume import SOFT_TISSUE_WINDOW, Volume
from fl_sim.data.sources.listing import Listing
from fl_sim.protocol.volumes import MAX_CHANNEL_NAME, VolumeForm
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing

_VOXELS_SAMPLED = 2**16
_MIN_NEGATIVE_SHARE = 0.002
_MIN_WINDOW_SHARE = 0.1


def find_oddities(
    volume: Volume, is_windowed: bool, window: tuple[float, float] | None
) -> Iterator[str]:
    """Yield the signs in a volume's values that it is not what it is taken for."""
    values = volume.values
    if min(values.shape[:3]) == 1:
        yield "is only one slice thick"
    step = max(1, round((values.size / _VOXELS_SAMPLED) ** (1 / 3)))
    # The sample rules out nearly every volume, so that few are sorted whole.
    sample = values[::step, ::step, ::step]
    if all(len(np.unique(one)) <= MAX_MASK_VALUES for one in (sample, values)):
        yield "has so few values that it may be blank, or a mask"
    if not is_windowed:
        return
    centre, width = window or SOFT_TISSUE_WINDOW
    if centre < width / 2 and np.mean(sample < 0) < _MIN_NEGATIVE_SHARE:
        yield "is windowed as CT, but is hardly ever negative, so it may not be in Hounsfield units"
    elif np.ptp(sample.astype(np.float32)) < _MIN_WINDOW_SHARE * width:
        yield "is windowed as CT, but its values span so little that they may be normalized"


def form_of(
    paths: list[str], traits: list[ImageTraits], channel_names: Sequence[str]
) -> VolumeForm | None:
    examples = zip(paths, traits, strict=True)
    form = VolumeForm.of_all((path, one.form) for path, one in examples if one.form)
    if not form or form.channels != len(channel_names):
        return form
    names = tuple(name[:MAX_CHANNEL_NAME] for name in channel_names)
    return form.model_copy(update={"channel_names": names})


def diagnose_volumes(
    listed: Listing, traits: list[ImageTraits], channel_names: Sequence[str], settings: Settings
) -> Iterator[Diagnostic]:
    """Say how volumes were read, and warn if not all alike."""
    form, paths = listed.volumes, listed.columns["path"]
    if not form:
        return
    volumes = {path: one for path, one in zip(paths, traits, strict=True) if one.grid}
    others = [path for path, one in volumes.items() if not one.windowed]
    says_ct = "ct" in map(str.lower, channel_names)
    if others and (says_ct or len(others) < len(volumes)):
        text = (
            f"{len(others):,} of the {len(volumes):,} volumes were not recognized as CT, and are "
            f"scaled by their percentiles: {listing(others, most=3)}. If they are CT, set `window`."
        )
        yield Diagnostic.warning("mixed-scaling", text, window="40,400")
    elif settings.window and others:
        text = "`window` has no effect: none of the volumes is CT."
        yield Diagnostic.warning("unused-window", text)
    elif not (others or settings.window):
        text = "the volumes are CT, and get the soft-tissue window. For another, set `window`."
        yield Diagnostic.note("default-window", text)
    yield from _diagnose_planes(form)
    if len(form.axes) == 1 and not settings.axes:
        text = f"the volumes are cut into {form.planes} slices. For another plane, set `axes`."
        yield Diagnostic.note("default-plane", text)
    by_oddity: dict[str, list[str]] = {}
    for path, one in volumes.items():
        for oddity in one.oddities:
            by_oddity.setdefault(oddity, []).append(path)
    for oddity, odd in by_oddity.items():
        which = (
            odd[0] if len(odd) == 1 else f"each of {len(odd):,} volumes ({listing(odd, most=3)})"
        )
        yield Diagnostic.warning("odd-volumes", f"{which} {oddity}.")


def diagnose_sites_volumes(form: VolumeForm | None) -> Iterator[Diagnostic]:
    """Warn if real sites do not all read their volumes alike."""
    if not form:
        return
    if len(form.windowed) > 1:
        text = (
            "some of the sites' volumes are CT, and others were not recognized as CT and are "
            "scaled by their percentiles. If all are CT, set `window`."
        )
        yield Diagnostic.warning("mixed-scaling", text, window="40,400")
    yield from _diagnose_planes(form)


def _diagnose_planes(form: VolumeForm) -> Iterator[Diagnostic]:
    if len(form.axes) > 1:
        text = (
            f"the volumes are cut in different planes, {form.planes}, as their spacings suggest. "
            "To cut all of them alike, set `axes`."
        )
        yield Diagnostic.warning("mixed-planes", text, axes="axial")

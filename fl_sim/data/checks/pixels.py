"""What the decoded images show to be wrong with how they were read."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fl_sim.data.checks.layout import CLASSES_LIKE_PATIENTS
from fl_sim.data.decoding.grey_levels import Decoded
from fl_sim.data.sources.columns import PATIENT_ID, as_columns, flag_for
from fl_sim.data.sources.listing import Listing
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic

FEWEST_GREY_LEVELS = 32
_MOST_MASK_COLOURS = 6
_MASKS_SHARE = (0.05, 0.8)  # fewer are blank slices, and more are drawings
_IMAGES_SAMPLED, _SIDE_SAMPLED = 9, 64


class Traits(NamedTuple):
    deep_peak: int | None
    windowed: bool
    needs_window: bool
    patient: str
    like_a_mask: bool
    truncated_peak: int | None

    @classmethod
    def of(cls, one: Decoded) -> Self:
        colours = one.image.getcolors(_MOST_MASK_COLOURS)
        like_a_mask = bool(colours) and one.deep_peak is None and not one.needs_window
        peak = int(np.asarray(one.image).max()) if one.is_truncated else None
        return cls(one.deep_peak, one.windowed, one.needs_window, one.patient, like_a_mask, peak)


def about_pixels(
    listing: Listing, traits: list[Traits], listed: Sequence[Diagnostic], settings: Settings
) -> list[Diagnostic]:
    """`listed` is what listing the files has found already."""
    found = []
    peaks = [one.deep_peak for one in traits if one.deep_peak is not None]
    if peaks and (bits := max(8, max(peaks).bit_length())) < settings.bit_depth - 1:
        text = (
            f"the 16-bit images peak at {max(peaks)}, so they will be dark. "
            f"Set bit-depth = {bits} to use their whole range."
        )
        found.append(Diagnostic.warning("dark-images", text, bit_depth=str(bits)))
    peaks = [one.truncated_peak for one in traits if one.truncated_peak is not None]
    if peaks and max(peaks) < 64:
        text = (
            "the 16-bit colour PNG files are dark, since only their high 8 bits can be read. "
            "Convert them to TIFF and set `bit-depth`, or scale them to 8 bits."
        )
        found.append(Diagnostic.warning("dark-images", text))
    if count := sum(one.needs_window for one in traits):
        text = (
            f"{count:,} CT images have no window, so tissue gets few grey levels. "
            "Set one in Hounsfield units: `--window 40,400` shows soft tissue."
        )
        found.append(Diagnostic.warning("no-window", text, window="40,400"))
    if settings.window and not any(one.windowed for one in traits):
        found.append(WINDOW_UNUSED)
    if not any(one.code == "masks" for one in listed):
        found += _masks(listing, traits)
    return found + _unused_patients(listing, traits, settings)


WINDOW_UNUSED = Diagnostic.warning(
    "unused-window", "`window` has no effect: none of the images is grey DICOM or has 16 bits."
)


def _masks(listing: Listing, traits: list[Traits]) -> list[Diagnostic]:
    domains = listing.columns.get("domain") or [""] * len(traits)
    rows = [row for row, one in enumerate(traits) if one.like_a_mask]
    sizes, flat = Counter(domains), Counter(domains[row] for row in rows)
    least, most = _MASKS_SHARE
    mixed = {name for name, count in flat.items() if least < count / sizes[name] < most}
    if not (rows := [row for row in rows if domains[row] in mixed]):
        return []
    text = (
        f"{len(rows):,} of the {len(traits):,} images look like masks or are blank: they have at "
        f"most {_MOST_MASK_COLOURS} colours. If so, leave them out with `exclude`."
    )
    return [Diagnostic.warning("masks", text)]


def _unused_patients(
    listing: Listing, traits: list[Traits], settings: Settings
) -> list[Diagnostic]:
    patients = [one.patient for one in traits if one.patient]
    pairs = set(zip(listing.labels.tolist(), (one.patient for one in traits), strict=True))
    is_one_each = len(pairs) == len(set(patients)) == len(listing.classes) > 1
    if is_one_each and listing.label_matrix is None and "label" not in settings.columns:
        text = (
            "the class folders look like patients: each class has one PatientID. Say where the "
            "labels are with `columns`, or give a table of them as `data`."
        )
        return [Diagnostic.warning(CLASSES_LIKE_PATIENTS, text)]
    if "group" in listing.columns or not 1 < len(set(patients)) < len(patients):
        return []
    roles = settings.columns | {"group": PATIENT_ID}
    text = (
        f"{len(patients):,} DICOM images are of {len(set(patients)):,} patients, who can be in "
        "both train and test, which inflates the scores. To keep each on one side, give "
        f"{flag_for(roles)}."
    )
    return [Diagnostic.warning("unused-patients", text, columns=as_columns(roles))]


def typical_span(pixels: np.ndarray, indices: np.ndarray) -> int:
    """The grey levels that the median image spans, without its extremes, such as burnt-in text."""
    chosen = indices[:: max(1, len(indices) // _IMAGES_SAMPLED)][:_IMAGES_SAMPLED]
    step = max(1, pixels.shape[1] // _SIDE_SAMPLED)
    values = np.sort(pixels[chosen, ::step, ::step].reshape(len(chosen), -1), kind="stable")
    extremes = values.shape[1] // 200
    return int(np.median(values[:, -1 - extremes] - values[:, extremes])) + 1

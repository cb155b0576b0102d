"""Checks of the decoded images, for signs that they were read wrongly."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fl_sim.data.checks.layout import CLASSES_LIKE_PATIENTS
from fl_sim.data.decoding.decoded import Decoded
from fl_sim.data.decoding.volume import Grid
from fl_sim.data.sources.columns import PATIENT_ID, as_columns, flag_for
from fl_sim.data.sources.listing import Listing
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import UNUSED_PATIENTS, Diagnostic

MIN_GREY_LEVELS = 32
MAX_MASK_VALUES = 6
_MASKS_SHARE = (0.05, 0.8)  # fewer are blank slices, and more are drawings
_IMAGES_SAMPLED, _ROWS_SAMPLED = 9, 64
WINDOW_UNUSED = Diagnostic.warning(
    "unused-window", "`window` has no effect: none of the images is grey DICOM or has 16 bits."
)


class ImageTraits(NamedTuple):
    """The facts about a decoded image that the checks need, once its pixels are gone."""

    deep_peak: int | None
    windowed: bool
    needs_window: bool
    patient: str
    like_a_mask: bool
    truncated_peak: int | None
    size: tuple[int, int]
    """Its own width and height, or those of a volume's slices."""
    sizes: tuple[tuple[int, int], ...] = ()
    """The same for each file of a bag."""
    is_turned: bool = False
    grid: Grid | None = None
    axis: int = 0
    """These two are a volume's own grid, and the first axis of its slices."""
    form: VolumeForm | None = None
    oddities: tuple[str, ...] = ()
    """The signs that a volume may be misread, each worded to follow its name."""

    @classmethod
    def of(cls, decoded: Decoded) -> Self:
        has_few_colours = bool(decoded.image.getcolors(MAX_MASK_VALUES))
        return cls(
            deep_peak=decoded.deep_peak,
            windowed=decoded.windowed,
            needs_window=decoded.needs_window,
            patient=decoded.patient,
            like_a_mask=has_few_colours and decoded.deep_peak is None and not decoded.needs_window,
            truncated_peak=int(np.asarray(decoded.image).max()) if decoded.is_truncated else None,
            size=decoded.image.size,
            is_turned=decoded.is_turned,
        )


def diagnose_pixels(
    listing: Listing, traits: list[ImageTraits], listed: Sequence[Diagnostic], settings: Settings
) -> list[Diagnostic]:
    """Run every check of the pixels. `listed` has the diagnostics from listing the files."""
    diagnostics = _diagnose_brightness(traits, settings)
    if not any(diagnostic.code == "masks" for diagnostic in listed):
        diagnostics += _diagnose_masks(listing, traits)
    return diagnostics + _diagnose_patient_ids(listing, traits, settings)


def _diagnose_brightness(traits: list[ImageTraits], settings: Settings) -> list[Diagnostic]:
    """Warn if `bit-depth` or `window` does not suit the images."""
    diagnostics = []
    peaks = [image.deep_peak for image in traits if image.deep_peak is not None]
    bits = max(8, max(peaks, default=0).bit_length())
    if peaks and bits < settings.bit_depth - 1:
        text = (
            f"the 16-bit images peak at {max(peaks)}, so they will be dark. "
            f"Set bit-depth = {bits} to use their whole range."
        )
        diagnostics.append(Diagnostic.warning("dark-images", text, bit_depth=str(bits)))
    if not peaks and settings.bit_depth < 16:
        text = "`bit-depth` is ignored: it is for 16-bit images with no stated depth or window."
        diagnostics.append(Diagnostic.note("ignored-setting", text))
    peaks = [image.truncated_peak for image in traits if image.truncated_peak is not None]
    if peaks and max(peaks) < 64:
        text = (
            "the 16-bit colour PNG files are dark, since only their high 8 bits can be read. "
            "Convert them to TIFF and set `bit-depth`, or scale them to 8 bits."
        )
        diagnostics.append(Diagnostic.warning("dark-images", text))
    count = sum(image.needs_window for image in traits)
    if count:
        text = (
            f"{count:,} CT images have no window, so tissue gets few grey levels. "
            "Set one in Hounsfield units: `--window 40,400` shows soft tissue."
        )
        diagnostics.append(Diagnostic.warning("no-window", text, window="40,400"))
    if settings.window and not any(image.windowed or image.grid for image in traits):
        diagnostics.append(WINDOW_UNUSED)
    return diagnostics


def _diagnose_masks(listing: Listing, traits: list[ImageTraits]) -> list[Diagnostic]:
    """Warn if a domain mixes ordinary images with some that have very few colours."""
    domains = listing.columns.get("domain") or [""] * len(traits)
    rows = [row for row, image in enumerate(traits) if image.like_a_mask]
    sizes, mask_counts = Counter(domains), Counter(domains[row] for row in rows)
    least, most = _MASKS_SHARE
    mixed = {name for name, count in mask_counts.items() if least < count / sizes[name] < most}
    rows = [row for row in rows if domains[row] in mixed]
    if not rows:
        return []
    text = (
        f"{len(rows):,} of the {len(traits):,} images look like masks or are blank: they have at "
        f"most {MAX_MASK_VALUES} colours. If so, leave them out with `exclude`."
    )
    return [Diagnostic.warning("masks", text)]


def _diagnose_patient_ids(
    listing: Listing, traits: list[ImageTraits], settings: Settings
) -> list[Diagnostic]:
    """Warn if DICOM's PatientID shows that classes are patients, or that `group` is missing."""
    patients = [image.patient for image in traits if image.patient]
    pairs = set(zip(listing.labels.tolist(), (image.patient for image in traits), strict=True))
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
        "both train and test, which inflates the scores. To keep each in one split, give "
        f"{flag_for(roles)}."
    )
    return [Diagnostic.warning(UNUSED_PATIENTS, text, columns=as_columns(roles))]


def typical_span(pixels: np.ndarray, indices: np.ndarray) -> int:
    """Measure the grey levels that the median image spans, without extremes such as text."""
    chosen = indices[:: max(1, len(indices) // _IMAGES_SAMPLED)][:_IMAGES_SAMPLED]
    step = max(1, pixels.shape[1] // _ROWS_SAMPLED)
    values = np.sort(pixels[chosen, ::step, ::step].reshape(len(chosen), -1), kind="stable")
    extremes = values.shape[1] // 200
    return int(np.median(values[:, -1 - extremes] - values[:, extremes])) + 1

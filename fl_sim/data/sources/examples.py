"""Reading one example from its files: an image, a volume, or a bag of either."""

import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import IO, NamedTuple, TypeVar, get_args

import numpy as np
from PIL import Image

from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.checks.volumes import find_oddities
from fl_sim.data.decoding.decoded import Decoded, UnreadableImageError
from fl_sim.data.decoding.dicom_series import find_series, read_series
from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.decoding.images import decode, joined_channels
from fl_sim.data.decoding.nifti import is_nifti_name, read_nifti
from fl_sim.data.decoding.slices import Slicing
from fl_sim.data.decoding.volume import Volume, check_volume_size, grey_levels, looks_like_ct
from fl_sim.data.sources.listing import ImageFile
from fl_sim.protocol.volumes import Modality, VolumeForm
from fl_sim.utils import limits

T = TypeVar("T")

_MODALITIES: dict[str, Modality] = {code: code for code in get_args(Modality)}


class Example(NamedTuple):
    """An example's images at one size, shaped (images, height, width, 3), and its traits."""

    name: str
    pixels: np.ndarray
    traits: ImageTraits
    image_names: list[str]
    """Each image's file, or its plane and its number from 0 in the RAS+ volume."""


def read_file(file: ImageFile, decoder: Callable[[IO[bytes]], T]) -> T:
    """Open a file and decode it. Every failure is raised as an UnreadableImageError."""
    if file.size > limits.IMAGE_FILE_BYTES:
        raise UnreadableImageError(f"over the limit of {limits.IMAGE_FILE_BYTES >> 20} MiB")
    try:
        with file.open() as opened:
            return decoder(opened)
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def read_image(file: ImageFile, scaling: IntensityScaling) -> Decoded:
    if file.kind == "channels":
        return joined_channels([read_image(channel, scaling) for channel in file.parts])
    return read_file(file, partial(decode, scaling=scaling))


def is_volume(file: ImageFile) -> bool:
    if file.kind == "channels":
        return is_volume(file.parts[0])
    # A manifest's row may leave out the suffix.
    return file.kind == "series" or any(map(is_nifti_name, file.location))


def read_example(
    file: ImageFile,
    scaling: IntensityScaling,
    slicing: Slicing,
    size: tuple[int, int],
    interpolation: str,
) -> Example:
    """Decode an example, and resize each of its images to a height and a width."""
    members = file.parts if file.kind == "bag" else (file,)
    images, traits, names = [], [], []
    for member in members:
        try:
            own_traits, pictures = _images_of(member, scaling, slicing)
        except UnreadableImageError as error:
            if member is file:
                raise
            raise type(error)(f"{member.name}: {error}") from error
        traits.append(own_traits)
        is_volume_in_bag = own_traits.grid and member is not file
        for name, picture in pictures:
            images.append(picture.pixels(*size, interpolation))
            names.append(f"{member.name} {name}" if is_volume_in_bag else name)
        if len(images) > limits.BAG_IMAGES:
            raise UnreadableImageError(
                f"it has over {limits.BAG_IMAGES:,} images or slices, which is the limit"
            )
    return Example(file.name, np.array(images), _joined(traits), names)


def _joined(members: list[ImageTraits]) -> ImageTraits:
    """Describe an example by its first file, and by what any of its volumes has."""
    forms = [one.form for one in members if one.form]
    if len({form.channels for form in forms}) > 1:
        raise UnreadableImageError("its volumes differ in their number of channels")
    form = VolumeForm.of_all(("", form) for form in forms)
    return members[0]._replace(
        sizes=tuple(one.size for one in members),
        form=form.model_copy(update={"per_example": (len(forms),) * 2}) if form else None,
        oddities=tuple(dict.fromkeys(text for one in members for text in one.oddities)),
    )


def _images_of(
    file: ImageFile, scaling: IntensityScaling, slicing: Slicing
) -> tuple[ImageTraits, Iterable[tuple[str, Decoded]]]:
    """Describe one file or series, and decode its images, each with a name."""
    if not is_volume(file):
        decoded = read_image(file, scaling)
        return ImageTraits.of(decoded), [(file.name, decoded)]
    volume = read_volume(file)
    spacing = volume.grid.canonical().spacing
    axes = slicing.axes_for(spacing)
    if not slicing.count and sum(volume.values.shape[axis] for axis in axes) > limits.BAG_IMAGES:
        raise UnreadableImageError(f"it has over {limits.BAG_IMAGES:,} slices; set `slices`")
    are_ct = _recognize_ct(volume)
    levels, is_windowed = _levels(volume, scaling.window, are_ct)
    modality = "CT" if any(are_ct) else volume.modality or "unknown"
    width, height = (side for axis, side in enumerate(levels.shape[:3]) if axis != axes[0])
    traits = ImageTraits(
        deep_peak=None,
        windowed=is_windowed,
        needs_window=False,
        patient=volume.patient,
        like_a_mask=False,
        truncated_peak=None,
        size=(width, height),
        grid=volume.grid,
        axis=axes[0],
        form=VolumeForm(
            channels=levels.shape[3],
            windowed=(is_windowed,),
            modalities=(_MODALITIES.get(modality, "other"),),
            axes=axes[:1],
            per_example=(1, 1),
        ),
        oddities=(*volume.oddities, *find_oddities(volume, is_windowed, scaling.window)),
    )
    slices = slicing.cut(levels, spacing)
    return traits, ((name, _as_picture(one)) for name, one in slices.items())


def read_volume(file: ImageFile) -> Volume:
    if file.kind == "series":
        found, others = find_series(file.parts)
        if len(found) != 1 or others:
            raise UnreadableImageError("its files are no longer one series")
        return read_series(found[0])
    if file.kind != "channels":
        return read_file(file, read_nifti)
    volumes = [read_volume(file.parts[0])]
    check_volume_size(volumes[0].grid.shape, len(file.parts) * volumes[0].values.shape[3])
    volumes += map(read_volume, file.parts[1:])
    if not all(volume.grid.matches(volumes[0].grid) for volume in volumes):
        raise UnreadableImageError("its channels are on different grids; register them first")
    return replace(volumes[0], values=np.concatenate([one.values for one in volumes], axis=3))


def _recognize_ct(volume: Volume) -> list[bool]:
    """Say which channels are CT, by the file's header or else by their air."""
    channels = np.moveaxis(volume.values, 3, 0)
    if volume.is_ct is not None:
        return [volume.is_ct] * len(channels)
    return [looks_like_ct(channel) for channel in channels]


def _levels(
    volume: Volume, window: tuple[float, float] | None, are_ct: list[bool]
) -> tuple[np.ndarray, bool]:
    """Scale a volume to uint8, and say whether any channel was windowed."""
    is_dicom = volume.is_ct is not None
    if is_dicom and len(are_ct) == 3 and volume.values.dtype == np.uint8:  # a clip in colour
        return volume.values, False
    if window and not is_dicom and len(are_ct) == 1:
        are_ct = [True]
    return grey_levels(volume, window, are_ct), any(are_ct)


def _as_picture(levels: np.ndarray) -> Decoded:
    """Repeat a single channel. A third that is missing stays black."""
    channels = levels.shape[2]
    padding = ((0, 0), (0, 0), (0, 3 - channels))
    return Decoded(
        Image.fromarray(np.pad(levels, padding, "edge" if channels == 1 else "constant"))
    )

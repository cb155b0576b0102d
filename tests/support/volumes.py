"""Writers of one volume as NIfTI, as a DICOM series and as a multi-frame DICOM file.

`values` is shaped (x, y, z), and `affine` maps its indices to RAS millimetres. In DICOM, the first
axis runs along a row and the last counts the slices. The values must then be 16-bit integers.
"""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from dicom_scans import item, pydicom, saved

from fl_sim.data.decoding.decoded import UnreadableImageError

nibabel = pytest.importorskip("nibabel")
# No flip or transpose leaves this volume or its spacing as it was.
VALUES = np.random.default_rng(0).permutation(120).reshape(4, 5, 6).astype(np.int16)
AFFINE = np.array([[0.5, 0, 0, -10], [0, 0.75, 0, 20], [0, 0, 3, 30], [0, 0, 0, 1]])


def reoriented(values, affine, axes=(0, 1, 2), flips=(False, False, False)):
    """Return the same voxels at the same places, with the axes transposed and then flipped."""
    values = values.transpose(*axes, *range(3, values.ndim))
    affine = np.array(affine, float)[:, [*axes, 3]]
    for axis in np.flatnonzero(flips):
        values = np.flip(values, axis)
        affine[:, 3] += affine[:, axis] * (values.shape[axis] - 1)
        affine[:, axis] *= -1
    return values, affine


def save_nifti(path, values, affine):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, affine, dtype=values.dtype), path)
    return Path(path)


def save_series(folder, values, affine, modality="MR", shuffled=True, prefix="", **tags):
    """Write a file for each slice, and return the paths in the order of the last axis.

    If `shuffled`, neither the names nor the instance numbers follow that order. Series in one
    folder need different prefixes. `tags` are set in every file.
    """
    series_uid = _uid(folder, prefix)
    paths = []
    for z, number in enumerate(_order(values.shape[2], shuffled)):
        scan = _scan(values[:, :, z].T, modality, series_uid, _uid(series_uid, number))
        scan.InstanceNumber = number + 1
        scan.ImagePositionPatient = _position(affine, z)
        scan.ImageOrientationPatient = _orientation(affine)
        scan.PixelSpacing = _pixel_spacing(affine)
        scan.SliceThickness = 7  # a wrong spacing, for a reader that would use it
        scan.update(tags)
        paths.append(Path(folder) / f"{prefix}{number:03}.dcm")
        saved(scan, paths[-1])
    return paths


def save_multi_frame(path, values, affine, modality="MR", shuffled=True, **tags):
    """Write an enhanced multi-frame file, or a clip without positions if `affine` is None.

    A clip keeps its order, and can be uint8 colour shaped (x, y, z, 3).
    """
    order = _order(values.shape[2], shuffled and affine is not None)
    scan = _scan(values.swapaxes(0, 2)[order], modality, _uid(path), _uid(path, "instance"))
    if affine is not None:
        shared = item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=_orientation(affine))],
            PixelMeasuresSequence=[item(PixelSpacing=_pixel_spacing(affine), SliceThickness=7)],
        )
        scan.SharedFunctionalGroupsSequence = [shared]
        scan.PerFrameFunctionalGroupsSequence = [
            item(PlanePositionSequence=[item(ImagePositionPatient=_position(affine, z))])
            for z in order
        ]
    scan.update(tags)
    saved(scan, path)
    return Path(path)


def _scan(pixels, modality, series_uid, instance_uid):
    scan = item(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage, SOPInstanceUID=instance_uid)
    scan.update({"Modality": modality, "SeriesInstanceUID": series_uid})
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = pixels.astype(np.int16, casting="same_kind")
    photometric = "RGB" if pixels.ndim == 4 else "MONOCHROME2"
    pixels = np.ascontiguousarray(pixels)
    scan.set_pixel_data(pixels, photometric, 8 * pixels.itemsize, generate_instance_uid=False)
    return scan


def _uid(*sources):
    return pydicom.uid.generate_uid(entropy_srcs=[str(source) for source in sources])


def _order(count, shuffled):
    return np.random.default_rng(1).permutation(count).tolist() if shuffled else list(range(count))


def _lps(vector):
    return [round(float(number), 6) for number in (-vector[0], -vector[1], vector[2])]


def _position(affine, z):
    return _lps(affine @ [0, 0, z, 1])


def _orientation(affine):
    along_row, down_column = (affine[:3, axis] for axis in (0, 1))
    return _lps(along_row / np.linalg.norm(along_row)) + _lps(
        down_column / np.linalg.norm(down_column)
    )


def _pixel_spacing(affine):
    """Return the distance between rows, and then that between columns."""
    return [round(float(np.linalg.norm(affine[:3, axis])), 6) for axis in (1, 0)]


def memory_to_refuse(read, message):
    """Return the peak number of bytes that `read` allocates before it raises `message`."""
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableImageError, match=message):
            read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

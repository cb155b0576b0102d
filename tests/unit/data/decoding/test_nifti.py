"""NIfTI against the arrays that were saved, and against nibabel's own loader."""

import gzip
import io
import itertools
import zipfile

import numpy as np
import pytest
from volumes import AFFINE, VALUES, memory_to_refuse, nibabel, reoriented, save_nifti

from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.decoding.nifti import is_nifti_name, labels_as_nifti, read_nifti
from fl_sim.data.decoding.volume import Grid

ORIENTATIONS = list(
    itertools.product(itertools.permutations(range(3)), itertools.product((False, True), repeat=3))
)


def content(values=VALUES, **fields):
    """Return a NIfTI-1 file, with fields of its header overwritten."""
    saved = nibabel.Nifti1Image(values, AFFINE).to_bytes()
    header = nibabel.Nifti1Header(saved[:348])
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + saved[348:]


def read(data):
    return read_nifti(io.BytesIO(data))


def test_nifti_is_known_by_its_suffix_in_any_case():
    names = ["a.nii", "a.NII.Gz", "a.gz", "a.nii.zip"]
    assert [is_nifti_name(name) for name in names] == [True, True, False, False]


def test_all_48_orientations_give_the_same_volume(tmp_path):
    for axes, flips in ORIENTATIONS:
        values, affine = reoriented(VALUES, AFFINE, axes, flips)
        with save_nifti(tmp_path / "a.nii.gz", values, affine).open("rb") as file:
            volume = read_nifti(file)
        np.testing.assert_array_equal(volume.values, VALUES[..., None], strict=True)
        np.testing.assert_allclose(volume.grid.affine, affine)
        assert volume.grid.shape == values.shape
        assert volume.grid.matches(Grid(VALUES.shape, AFFINE))
        assert volume.is_ct is None


def test_labels_are_written_on_the_inputs_own_grid():
    labels = VALUES.astype(np.uint8)
    for axes, flips in ORIENTATIONS:
        expected, affine = reoriented(labels, AFFINE, axes, flips)
        written = labels_as_nifti(labels, Grid(expected.shape, affine))
        image = nibabel.Nifti1Image.from_bytes(gzip.decompress(written))
        np.testing.assert_array_equal(np.asarray(image.dataobj), expected, strict=True)
        for form, code in (image.get_qform(coded=True), image.get_sform(coded=True)):
            np.testing.assert_allclose(form, affine, atol=0.002)
            assert code == 1
        assert image.header.get_xyzt_units()[0] == "mm"
        assert written[4:8] == bytes(4)  # gzip's time stamp


def test_big_endian_nifti_2_is_read_from_a_zip_file():
    header = nibabel.Nifti2Header(endianness=">")
    saved = nibabel.Nifti2Image(VALUES, AFFINE, header, dtype=np.int16).to_bytes()
    with zipfile.ZipFile(io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.nii", saved)
        with archive.open("a.nii") as file:
            np.testing.assert_array_equal(read_nifti(file).values[..., 0], VALUES, strict=True)


def test_scaled_values_are_in_real_units():
    values = read(content(scl_slope=0.5, scl_inter=-1024)).values[..., 0]
    np.testing.assert_array_equal(values, np.float32(VALUES / 2 - 1024), strict=True)


@pytest.mark.parametrize(("code", "millimetres"), [(0, 1), (1, 1000), (2 + 8, 1), (3, 0.001)])
def test_units_become_millimetres(code, millimetres):
    affine = read(content(xyzt_units=code)).grid.affine
    np.testing.assert_allclose(affine[:3], millimetres * AFFINE[:3])


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ((12, 10), (12, 10, 1, 1)),
        ((4, 5, 6, 1, 1), (4, 5, 6, 1)),
        ((4, 5, 2, 3), (4, 5, 2, 3)),
        ((4, 5, 2, 1, 3), (4, 5, 2, 3)),
    ],
)
def test_further_axes_are_channels(stored, expected):
    values = read(content(VALUES.reshape(stored))).values
    np.testing.assert_array_equal(values, VALUES.reshape(expected), strict=True)


REFUSED = {
    "not a NIfTI": b"text",
    "in one file": content(magic=b"ni1"),
    "4 channels": content(VALUES.reshape(5, 3, 2, 4)),
    "more than four axes": content(VALUES.reshape(5, 3, 2, 2, 2)),
    "no voxels": content(dim=[3, 4, -5, -6, 1, 1, 1, 1]),
    "complex64": content(VALUES.astype(np.complex64)),
    "RGB": content(datatype=128, bitpix=24),
    "singular": content(srow_x=0),
    "not finite": content(srow_x=np.nan),
    "cut short": content()[:-1],
    "fewer voxels": gzip.compress(content())[:-20],
    "CRC check failed": gzip.compress(content())[:-8] + bytes(8),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(message):
    with pytest.raises(UnreadableImageError, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("size", "message"), [(30000, "over the limit"), (800, "cut short")])
def test_a_header_that_claims_a_large_volume_costs_no_memory(tmp_path, pack, size, message):
    path = tmp_path / "a.nii"
    path.write_bytes(pack(content(dim=[3, size, size, size, 1, 1, 1, 1]) + bytes(2**22)))
    with path.open("rb") as file:
        assert memory_to_refuse(lambda: read_nifti(file), message) < 2**21

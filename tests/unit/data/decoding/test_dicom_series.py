"""DICOM series and multi-frame files, against the arrays that were saved and worked examples."""

import struct
import sys

import numpy as np
import pytest
from dicom_scans import item, pydicom, saved, scan
from volumes import AFFINE, VALUES, memory_to_refuse, reoriented, save_multi_frame, save_series

from fl_sim.data.decoding.decoded import MissingDecoderError, UnreadableImageError
from fl_sim.data.decoding.dicom_series import find_series, read_series
from fl_sim.data.decoding.volume import Grid
from fl_sim.data.sources.listing import on_disk

ORIENTATIONS = {
    "axial": ((0, 1, 2), (True, True, False)),
    "reversed": ((0, 1, 2), (True, True, True)),
    "coronal": ((0, 2, 1), (True, True, False)),
    "sagittal": ((1, 2, 0), (True, True, True)),
}


def find(folder):
    return find_series([on_disk(path, path.name) for path in sorted(folder.iterdir())])


def read(folder):
    [series], _ = find(folder)
    return read_series(series)


def edit(path, **tags):
    dataset = pydicom.dcmread(path)
    dataset.update(tags)
    dataset.save_as(path)


def names(files):
    return [file.name for file in files]


@pytest.mark.parametrize("save", [save_series, save_multi_frame])
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_every_orientation_gives_the_same_volume(tmp_path, save, orientation):
    values, affine = reoriented(VALUES, AFFINE, *ORIENTATIONS[orientation])
    save(tmp_path if save is save_series else tmp_path / "a.dcm", values, affine, PatientID="p1")
    volume = read(tmp_path)
    np.testing.assert_array_equal(volume.values, VALUES[..., None], strict=True)
    assert volume.grid.matches(Grid(VALUES.shape, AFFINE))
    assert (volume.is_ct, volume.patient, volume.is_inverted) == (False, "p1", False)


def test_the_affine_follows_the_standard_and_keeps_a_gantry_tilt(tmp_path):
    tags = {"ImageOrientationPatient": [1, 0, 0, 0, 0.96, -0.28], "PixelSpacing": [2, 0.5]}
    for z, path in enumerate(save_series(tmp_path, VALUES, AFFINE, **tags)):
        edit(path, ImagePositionPatient=[10, 20, 30 + 4 * z])
    expected = [[-0.5, 0, 0, -10], [0, -1.92, 0, -20], [0, -0.56, 4, 30], [0, 0, 0, 1]]
    np.testing.assert_allclose(read(tmp_path).grid.affine, expected)


def test_each_slice_has_its_own_rescale(tmp_path):
    paths = save_series(tmp_path, VALUES, AFFINE, "CT", PhotometricInterpretation="MONOCHROME1")
    for z, path in enumerate(paths):
        edit(path, RescaleSlope=z + 1, RescaleIntercept=-100 * z)
    volume = read(tmp_path)
    expected = np.float32(VALUES * np.arange(1, 7) - 100 * np.arange(6))
    np.testing.assert_array_equal(volume.values[..., 0], expected, strict=True)
    assert volume.is_ct and volume.is_inverted


def test_a_frames_own_rescale_overrides_the_shared_one(tmp_path):
    path = save_multi_frame(tmp_path / "a.dcm", VALUES, AFFINE, "CT", shuffled=False)
    dataset = pydicom.dcmread(path)
    groups = dataset.SharedFunctionalGroupsSequence[0], dataset.PerFrameFunctionalGroupsSequence[2]
    for group, intercept in zip(groups, (-1000, 0), strict=True):
        group.PixelValueTransformationSequence = [item(RescaleSlope=2, RescaleIntercept=intercept)]
    dataset.save_as(path)
    expected = 2 * VALUES + [-1000, -1000, 0, -1000, -1000, -1000]
    np.testing.assert_array_equal(read(tmp_path).values[..., 0], expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_clip_keeps_its_order_and_lies_as_an_axial_slice_does(tmp_path, channels):
    values = np.stack([VALUES + channel for channel in range(channels)], -1).astype(np.uint8)
    path = save_multi_frame(tmp_path / "a.dcm", values.squeeze(), None, "US")
    dataset = pydicom.dcmread(path)
    dataset.compress(pydicom.uid.RLELossless, encoding_plugin="pydicom")
    dataset.save_as(path)
    volume = read(tmp_path)
    np.testing.assert_array_equal(volume.values, values[::-1, ::-1], strict=True)
    assert volume.grid.spacing == (1, 1, 1)


def test_a_clip_with_a_palette_becomes_rgb(tmp_path):
    tags = {"PhotometricInterpretation": "PALETTE COLOR", "PixelSpacing": [0.2, 0.1]}
    for step, colour in enumerate(("Red", "Green", "Blue")):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [120, 0, 16]
        table = np.arange(120, dtype="<u2") * 256 * step
        tags[f"{colour}PaletteColorLookupTableData"] = table.tobytes()
    save_multi_frame(tmp_path / "a.dcm", VALUES.astype(np.uint8), None, "US", **tags)
    volume = read(tmp_path)
    np.testing.assert_array_equal(volume.values, VALUES[::-1, ::-1, :, None] * [0, 1, 2])
    assert volume.grid.spacing == pytest.approx((0.1, 0.2, 1))


def test_series_in_one_folder_are_told_apart_and_other_files_are_returned(tmp_path):
    second = save_series(tmp_path, VALUES, AFFINE, prefix="a", SeriesInstanceUID="1.2")
    first = save_series(tmp_path, VALUES, AFFINE, prefix="b", SeriesInstanceUID="1.1")
    clips = [
        save_multi_frame(tmp_path / name, VALUES, None, SeriesInstanceUID="1.3", SOPInstanceUID=uid)
        for name, uid in (("d.dcm", "1.3.1"), ("c.dcm", "1.3.2"))
    ]
    save_series(tmp_path, VALUES[..., :1], AFFINE, prefix="lone")
    saved(scan(SeriesInstanceUID="1.1"), tmp_path / "radiograph.dcm")
    report = scan()
    del report.PixelData, report.Rows
    saved(report, tmp_path / "report.dcm")
    (tmp_path / "text.txt").write_text("notes")
    found, others = find(tmp_path)
    expected = [first, second, clips[:1], clips[1:]]
    assert [names(series.files) for series in found] == [names(paths) for paths in expected]
    assert not any(series.problem for series in found)
    assert names(others) == ["lone000.dcm", "radiograph.dcm", "report.dcm", "text.txt"]


@pytest.mark.parametrize(
    "mark", [{"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, {"SeriesDescription": "Scout"}]
)
def test_a_localizer_is_split_off_from_its_series(tmp_path, mark):
    save_series(tmp_path, VALUES, AFFINE, SeriesInstanceUID="1.1")
    values, affine = reoriented(VALUES[:, :1], AFFINE, (0, 2, 1))
    save_series(tmp_path, values, affine, prefix="x", SeriesInstanceUID="1.1", **mark)
    [series, localizer], _ = find(tmp_path)
    assert (len(series.files), series.problem, series.is_localizer) == (6, "", False)
    assert (names(localizer.files), localizer.is_localizer) == (["x000.dcm"], True)


def test_a_gap_is_named(tmp_path):
    save_series(tmp_path, VALUES, AFFINE, shuffled=False)[2].unlink()
    with pytest.raises(UnreadableImageError, match=r"gap of 6 mm between 001\.dcm and 003\.dcm"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImagePositionPatient": [10, -20, 33]}, "duplicate position"),
        ({"ImagePositionPatient": [10, -20, 37]}, "1 mm out of place"),
        ({"ImagePositionPatient": [12, -20, 36]}, "2 mm out of place"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "different orientations"),
        ({"Rows": 9}, "different sizes"),
        ({"PixelSpacing": [1, 1]}, "different pixel sizes"),
        ({"PixelSpacing": None}, "no PixelSpacing"),
    ],
)
def test_a_slice_that_does_not_fit_is_named(tmp_path, tags, cause):
    edit(save_series(tmp_path, VALUES, AFFINE, shuffled=False)[2], **tags)
    [series], _ = find(tmp_path)
    assert cause in series.problem and "002.dcm" in series.problem


def test_a_truncated_slice_is_named(tmp_path):
    path = save_series(tmp_path, VALUES, AFFINE)[-1]
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UnreadableImageError, match=f"^{path.name}: "):
        read(tmp_path)


@pytest.mark.parametrize(
    ("affine", "frames", "is_compressed", "message"),
    [
        (None, 2**31 - 1, False, "over the limit"),
        (None, 400, False, "less than expected"),
        (None, 400, True, "cut short"),
        (AFFINE, 400, False, "only 6 of the 400 frames"),
    ],
)
def test_a_header_that_claims_a_large_volume_costs_no_memory(
    tmp_path, affine, frames, is_compressed, message
):
    path = save_multi_frame(tmp_path / "a.dcm", VALUES, affine)
    dataset = pydicom.dcmread(path)
    if is_compressed:
        dataset.compress(pydicom.uid.RLELossless, encoding_plugin="pydicom")
    dataset.update({"Rows": 1000, "Columns": 1000, "NumberOfFrames": frames})
    dataset.save_as(path)
    if not is_compressed:  # the length of PixelData, which precedes it, makes the same claim
        content, length = path.read_bytes(), VALUES.nbytes
        path.write_bytes(content[: -length - 4] + struct.pack("<I", 8 * 10**8) + content[-length:])
    assert memory_to_refuse(lambda: read(tmp_path), message) < 2**22


def test_without_pydicom_the_error_names_the_extra(tmp_path, monkeypatch):
    save_series(tmp_path, VALUES, AFFINE)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(MissingDecoderError, match="extra `dicom`"):
        find(tmp_path)

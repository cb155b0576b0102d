"""DICOM against the standard's formulas, and against pydicom on the files that it ships."""

import io
from pathlib import Path

import numpy as np
import pytest
from dicom_scans import VALUES, item, pydicom, saved, scan, write_scans
from PIL import Image
from samples import as_read, split_of, suggested

from fl_sim.data.decoding.decoded import MissingDecoderError, NoPixelsError, UnreadableImageError
from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.decoding.images import decode

PYDICOMS = Path(pydicom.__file__).parent / "data/test_files"
CT = {"RescaleSlope": 1, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": 128, "WindowWidth": 256}


def table(descriptor, data, kind="US"):
    one = pydicom.Dataset()
    one.add_new("LUTDescriptor", "US", descriptor)
    one.add_new("LUTData", kind, data)
    return [one]


def grey(content, **options):
    return np.asarray(decode(io.BytesIO(content), IntensityScaling(**options)).image)[
        0, :, 0
    ].tolist()


def grouped(key):
    macros = item(
        PixelValueTransformationSequence=[item(**CT)], FrameVOILUTSequence=[item(**WINDOW)]
    )
    return {key: [macros]}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, [0, 62, 65, 255]),
        ({"photometric": "MONOCHROME1"}, [255, 193, 190, 0]),
        ({"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [255, 193, 190, 0]),
        ({"PresentationLUTShape": "INVERSE"}, [255, 193, 190, 0]),
        ({"RescaleSlope": -2, "RescaleIntercept": 5}, [255, 193, 190, 0]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 62, 65, 255]),
        (CT | WINDOW, [0, 0, 51, 255]),
        ({"RescaleIntercept": -1000} | WINDOW, [0, 0, 51, 255]),
        (CT | {"WindowCenter": [128, 0], "WindowWidth": [256, 9]}, [0, 0, 51, 255]),
        (grouped("SharedFunctionalGroupsSequence"), [0, 0, 51, 255]),
        (grouped("PerFrameFunctionalGroupsSequence"), [0, 0, 51, 255]),
        # 255 / (1 + e^(-4 (x - 128) / 256))
        (CT | WINDOW | {"VOILUTFunction": "SIGMOID"}, [0, 30, 59, 255]),
        (
            CT | {"WindowCenter": 50, "WindowWidth": 4, "VOILUTFunction": "LINEAR_EXACT"},
            [0, 0, 191, 255],
        ),
        (CT | WINDOW | {"VOILUTSequence": table([3, 50, 12], [0, 819, 4095])}, [0, 0, 51, 255]),
        (
            {"VOILUTSequence": table([1100, 0, 8], [n // 5 for n in range(1100)])},
            [0, 200, 210, 219],
        ),
        ({"VOILUTSequence": table([4, 1049, 8], bytes([9, 8, 7, 6]), "OW")}, [9, 9, 7, 6]),
        ({"ModalityLUTSequence": table([2, 1000, 16], [257, 514])}, [1, 1, 2, 2]),
    ],
)
def test_grey_levels_are_those_of_the_standard(tags, expected):
    assert grey(saved(scan(**tags))) == expected


def test_sixteen_bits_tell_their_peak_and_two_frames_are_refused():
    assert decode(io.BytesIO(saved(scan(bits=16))), IntensityScaling()).deep_peak == 4095
    with pytest.raises(UnreadableImageError, match="2 frames"):
        grey(saved(scan(np.zeros((2, 4, 4)))))


def test_a_slice_with_no_negative_value_is_scaled_like_its_neighbours():
    with_air, without = scan(np.array([[-5, 3000]]), bits=16), scan(np.array([[5, 3000]]), bits=16)
    without.PixelRepresentation = 1
    assert grey(saved(with_air))[1] == grey(saved(without))[1] == 139


def test_one_window_gives_one_picture_whatever_a_site_stores():
    units = np.array([[-1000, -160, 40, 239]])
    Image.fromarray((units + 32768).astype(np.uint16)).save(png := io.BytesIO(), "PNG")
    files = [
        scan(units + 1000, **CT, **WINDOW),
        scan(units, bits=16, WindowCenter=0, WindowWidth=9),
    ]
    assert [grey(saved(one), window=(40, 400)) for one in files] == [[0, 0, 128, 255]] * 2
    assert grey(png.getvalue(), window=(32808, 400)) == [0, 0, 128, 255]


@pytest.mark.parametrize("implicit", [True, False])
def test_a_file_needs_no_preamble(implicit):
    del (one := scan()).file_meta
    pydicom.dcmwrite(file := io.BytesIO(), one, implicit_vr=implicit, little_endian=True)
    assert grey(file.getvalue()) == [0, 62, 65, 255]


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_was_cut_short_is_damaged_and_not_a_report():
    whole = saved(scan())
    read = pydicom.dcmread(io.BytesIO(whole))
    between_elements = {one.value_tell + one.length for one in read.elements()}
    for length in set(range(133, len(whole))) - between_elements:
        with pytest.raises(UnreadableImageError) as caught:
            grey(whole[:length])
        assert not isinstance(caught.value, NoPixelsError), length


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_aborts_its_decoder_is_named_and_the_next_is_read():
    whole = (PYDICOMS / "SC_rgb_jpeg_gdcm.dcm").read_bytes()
    start = whole.rindex(b"\xff\xd8") + 2
    with pytest.raises(UnreadableImageError, match="compressed pixels are damaged"):
        grey(whole[:start] + bytes(4) + whole[start + 4 :])
    assert grey(whole) == [255] * 100


def test_an_export_is_known_by_content_and_its_reports_are_counted():
    write_scans(Path("data"), (".IMA", "", ".img", ".png"), **CT, **WINDOW)
    report = item(SOPClassUID=pydicom.uid.BasicTextSRStorage, SOPInstanceUID="1.2")
    report.file_meta = pydicom.dataset.FileMetaDataset()
    report.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    saved(report, "data/a/SR1")
    split = split_of(data="data", clients=1)
    assert (len(as_read(split)), split.warnings) == (24, [])
    assert split.notes == ["skipped 1 DICOM files that hold no image."]


def test_the_patients_id_is_offered_as_the_group():
    write_scans(Path("data"), **CT, **WINDOW)
    saved(scan(PatientID="data0"), "data/b/again.dcm")
    (warning,) = split_of(data="data", clients=1).warnings
    found = as_read(split_of(data="data", clients=1, **suggested(warning)), "group")
    assert (found["b/again.dcm"], found["a/0.dcm"]) == (("b", "data0"), ("a", "data0"))
    saved(scan(), "data/b/nameless.dcm")
    split = split_of(data="data", clients=1, **suggested(warning))
    assert "1 images have no patient's id" in split.notes[-1]
    assert as_read(split, "group")["b/nameless.dcm"][1] not in {one[1] for one in found.values()}


def test_classes_of_one_patient_each_are_pointed_out():
    for name in ("Ada", "Bo"):
        for number in range(6):
            saved(
                scan(VALUES + np.array([number, 0, 0, 0]), PatientID=name),
                f"data/{name}/{number}.dic",
            )
    assert "each class has one PatientID" in split_of(data="data", clients=1).warnings[0]


def pydicoms_own(path):
    from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

    one = pydicom.dcmread(path, force=True)
    if "TransferSyntaxUID" not in one.file_meta:
        return None
    values, bits = one.pixel_array, one.BitsStored
    if one.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, one)
        return colours / np.iinfo(colours.dtype).max * 255
    ends = np.array([0, 2**bits - 1]) - one.PixelRepresentation * 2 ** (bits - 1)
    if values.ndim == 2:
        values, ends = (
            apply_voi_lut(apply_modality_lut(values, one), one),
            apply_modality_lut(ends, one),
        )
    levels = np.atleast_3d((values.astype(float) - ends[0]) / (ends[1] - ends[0]) * 255)
    return 255 - levels if one.PhotometricInterpretation == "MONOCHROME1" else levels


@pytest.mark.filterwarnings("ignore")
def test_pydicoms_own_files_are_decoded_as_it_does_or_refused_with_cause():
    syntaxes = set()
    for path in sorted(PYDICOMS.glob("*.dcm")):
        try:
            with path.open("rb") as file:
                ours = np.asarray(decode(file, IntensityScaling()).image)
        except UnreadableImageError as error:
            if "frames" not in str(error) and not isinstance(error, MissingDecoderError):
                with pytest.raises(Exception):  # noqa: B017
                    pydicom.dcmread(path, force=True).pixel_array  # noqa: B018
            continue
        if (theirs := pydicoms_own(path)) is not None:
            assert np.abs(ours - theirs).max() <= 2, path.name
            syntaxes.add(pydicom.dcmread(path, force=True).file_meta.TransferSyntaxUID)
    uid = pydicom.uid
    assert {uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000, uid.RLELossless} <= syntaxes


def test_an_8_bit_palette_in_16_bit_words_is_not_black():
    one = scan(np.array([[0, 100, 255]]), "PALETTE COLOR", 16)
    for colour in ("Red", "Green", "Blue"):
        one.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        one.add_new(
            f"{colour}PaletteColorLookupTableData", "OW", np.arange(256, dtype="<u2").tobytes()
        )
    assert grey(saved(one)) == [0, 100, 255]


def test_a_voi_table_may_start_below_zero_under_implicit_vr():
    lookup = table([256, 2**16 - 100, 16], (np.arange(256, dtype="<u2") * 257).tobytes(), "OW")
    one = scan(np.array([[0, 900, 1000, 4095]]), VOILUTSequence=lookup, **CT)
    one.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    assert grey(saved(one)) == [0, 0, 100, 255]

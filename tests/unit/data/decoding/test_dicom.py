"""DICOM against the standard's formulas, and against pydicom on the files that it ships."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import ROOT, as_read, command, split_of, suggested

import fl_sim
from fl_sim.data.decoding.grey_levels import (
    Greys,
    MissingDecoderError,
    NoPixelsError,
    UnreadableImageError,
)
from fl_sim.data.decoding.images import decode
from fl_sim.runs.folder import RunFolder

pydicom = pytest.importorskip("pydicom")
PYDICOMS = Path(pydicom.__file__).parent / "data/test_files"
VALUES = np.array([[0, 1000, 1051, 4095]])
CT = {"RescaleSlope": 1, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": 128, "WindowWidth": 256}


def item(**tags):
    (one := pydicom.Dataset()).update(tags)
    return one


def table(descriptor, data, kind="US"):
    one = pydicom.Dataset()
    one.add_new("LUTDescriptor", "US", descriptor)
    one.add_new("LUTData", kind, data)
    return [one]


def scan(values=VALUES, photometric="MONOCHROME2", bits=12, **tags):
    one = item(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    one.set_pixel_data(values.astype("i2" if values.min() < 0 else "u2"), photometric, bits)
    one.update(tags)
    return one


def saved(one, path=None):
    one.save_as(file := io.BytesIO(), enforce_file_format=True)
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(file.getvalue())
    return file.getvalue()


def grey(content, **options):
    return np.asarray(decode(io.BytesIO(content), Greys(**options)).image)[0, :, 0].tolist()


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
    assert decode(io.BytesIO(saved(scan(bits=16))), Greys()).deep_peak == 4095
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


def write_scans(root, suffixes=(".dcm",), **tags):
    rng = np.random.default_rng(list(str(root).encode()))
    for number in range(24):
        values = rng.integers(900, 1100, (8, 8))
        values[2 * (number % 2)] += 100
        path = root / "ab"[number % 2] / f"{number}{suffixes[number % len(suffixes)]}"
        saved(scan(values, **{"PatientID": f"{root.name}{number}"} | tags), path)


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


def test_a_site_whose_images_lose_their_contrast_is_named(sites):
    shutil.rmtree("data")
    for name, tags in {"a": WINDOW, "b": {"Modality": "CT"}, "c": WINDOW}.items():
        write_scans(Path("data", name), **CT, **tags)
    simulated = split_of(data="data", partition="domain").warnings
    assert "24 CT images have no window" in simulated[0]
    assert simulated[1].startswith("the images of b typically span under 32")
    assert simulated[1] in sites.train()["warnings"]
    assert not any("grey" in text for text in sites.train(window="40,400", out="again")["warnings"])


def test_an_export_decodes_as_its_run_did(tiny):
    write_scans(Path("data"), **CT, **WINDOW, VOILUTFunction="SIGMOID")
    ways = {"window": {"window": "40,400"}, "linear": {"dicom_decoding": "linear"}, "standard": {}}
    seen = set()
    for name, given in ways.items():
        settings = tiny | {"data": "data", "method": "fedavg", "clients": 1, "out": name} | given
        fl_sim.run(**settings)
        command("export", name, "--out", f"{name}-model")
        pixels = split_of(**settings).clients["c00"]["train"].cache.pixels[0]
        image = fl_sim.load(f"{name}-model").preprocess("data/a/0.dcm")
        torch.testing.assert_close(image, torch.tensor(pixels).permute(2, 0, 1) / 127.5 - 1)
        seen.add(pixels.tobytes())
    assert len(seen) == 3
    assert json.loads(Path("window-model/model.json").read_text())["format"] == 2


def test_what_release_0_1_stored_keeps_its_decoding(tiny):
    saved(scan(np.full((8, 8), 1000), **CT, **WINDOW, VOILUTFunction="SIGMOID"), "black.dcm")
    Image.new("L", (8, 8)).save("black.png")
    model = fl_sim.load(ROOT / "tests/fixtures/format-1/model")
    assert torch.equal(model.preprocess("black.dcm"), model.preprocess("black.png"))

    write_scans(Path("data"), **CT, **WINDOW, VOILUTFunction="SIGMOID")
    settings = tiny | {"data": "data", "clients": 1}
    fl_sim.run(**settings, dicom_decoding="linear")
    plan = json.loads((file := RunFolder(Path("run")).plan_file).read_text())
    del plan["job"]["settings"]["dicom_decoding"]  # as that release wrote it
    file.write_text(json.dumps(plan))
    assert fl_sim.run(**settings | {"rounds": 3})["rounds"] == 3
    with pytest.raises(fl_sim.InputError, match="dicom-decoding"):
        fl_sim.run(**settings | {"rounds": 4}, dicom_decoding="standard")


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
                ours = np.asarray(decode(file, Greys()).image)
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

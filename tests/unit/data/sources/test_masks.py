"""Each form of mask gives the clean form's result, or a message that names the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from masks import drawn, masks_read, save
from PIL import Image, ImageFilter
from samples import said, split_of, suggested

from fl_sim import InputError


def cases(structures=1, size=(20, 24)):
    rng = np.random.default_rng(0)
    return [drawn(rng, structures, size, empty=number == 3) for number in range(6)]


def write(image_name, mask_name, convert=lambda mask: mask, structures=1, **options):
    written = cases(structures)
    for number, (image, mask) in enumerate(written):
        save(Path("data", image_name.format(number)), image)
        save(Path("data", mask_name.format(number)), convert(mask), **options)
    return [mask for _, mask in written]


def assert_reads(expected, data="data", **settings):
    split, masks = masks_read(data, **settings)
    assert [mask.tolist() for mask in masks] == [mask.tolist() for mask in expected]
    return split


def with_palette(colours):
    def convert(mask):
        picture = Image.fromarray(mask)
        picture.putpalette(bytes(np.array(colours, np.uint8)))
        return picture

    return convert


def in_colours(*colours):
    return lambda mask: np.array(colours, np.uint8)[mask]


def with_own_palette(mask):
    """As an optimizer saves it: each file numbers its colours in another order."""
    order = np.random.default_rng(int(mask.sum())).permutation(3).astype(np.uint8)
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)])[np.argsort(order)]
    return with_palette(colours)(order[mask])


FORMS = {
    "0/255": (1, "png", lambda mask: 255 * mask),
    "1-bit": (1, "png", lambda mask: Image.fromarray(mask > 0)),
    "16-bit": (1, "png", lambda mask: 65535 * mask.astype(np.uint16)),
    "float": (1, "tif", lambda mask: mask.astype(np.float32)),
    "gif": (1, "gif", lambda mask: 255 * mask),
    "bmp": (1, "bmp", in_colours((0, 0, 0), (255, 255, 255))),
    "jpeg": (1, "jpg", in_colours((0, 0, 0), (255, 255, 255))),
    "alpha": (1, "png", in_colours((0, 0, 0, 0), (0, 0, 0, 255))),
    "transparent": (1, "png", in_colours((255, 255, 255, 0), (200, 0, 0, 255))),
    "0/1/2": (2, "png", lambda mask: mask),
    "0/128/255": (2, "png", in_colours(0, 128, 255)),
    "rgb": (2, "png", in_colours((0, 0, 0), (255, 0, 0), (0, 255, 0))),
    "shades of red": (2, "png", in_colours((0, 0, 0), (1, 0, 0), (2, 0, 0))),
    "palette": (2, "png", with_palette([(68, 1, 84), (0, 128, 0), (128, 0, 0)])),
    "reordered palettes": (2, "png", with_own_palette),
    "colour gif": (2, "gif", in_colours((0, 0, 0), (255, 0, 0), (0, 255, 0))),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_labels(form):
    structures, suffix, convert = FORMS[form]
    split = assert_reads(write("images/{}.png", f"masks/{{}}.{suffix}", convert, structures))
    assert split.classes == ("0", "1", "2")[: structures + 1]
    assert not split.warnings


def test_soft_edges_are_cut_at_half():
    def blurred(mask):
        return Image.fromarray(255 * mask).filter(ImageFilter.GaussianBlur(0.5))

    assert "cut at 128" in said(assert_reads(write("images/{}.png", "masks/{}.png", blurred)))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.png", "{}_mask.png"),
        ("Kvasir-SEG/images/{}.png", "Kvasir-SEG/masks/{}.png"),
        ("Original/c{}.bmp", "Ground Truth/C{}.png"),
        ("Training_Input/ISIC_{}.png", "Training_GroundTruth/ISIC_{}_segmentation.png"),
        ("images/image_{}.png", "labels/mask_{}.png"),
        ("images/seg_{}.png", "masks/seg_{}.png"),
        ("images/case{}.png", "annotations/case{}_lesion.png"),
        ("c{0}/images/c{0}.png", "c{0}/masks/c{0}.png"),
    ],
)
def test_each_layout_pairs_the_files(image, mask):
    assert_reads(write(image, mask))


def test_a_zip_file_is_read_as_its_folder():
    expected = write("images/{}.png", "masks/{}.png")
    assert_reads(expected, shutil.make_archive("data", "zip", "data"))


def test_equal_names_are_paired_within_their_site_and_split():
    rng, expected = np.random.default_rng(0), []
    for folder in ("a/test", "a/train", "b/test", "b/train"):
        for number in range(2):
            image, mask = drawn(rng)
            save(f"data/{folder}_images/{number}.png", image)
            save(f"data/{folder}_masks/{number}.png", mask)
            expected.append(mask)
    split = assert_reads(expected, partition="domain")
    tested = {name: own["test"].indices.tolist() for name, own in split.clients.items()}
    assert tested == {"a": [0, 1], "b": [4, 5]}


def test_an_images_several_files_are_joined():
    expected = write("{}.png", "{}_mask.png")
    piece = np.zeros_like(expected[0])
    piece[-3:-1, 2:5] = 1
    save("data/0_mask_1.png", piece)
    assert_reads([expected[0] | piece, *expected[1:]])


@pytest.mark.parametrize(
    "name",
    [
        *("masks/{1}/{0}.png", "masks/{0}_{1}.png", "masks/{0}/{1}.png"),
        *("{1} masks/{0}.png", "masks_{1}/{0}.png", "images/{0}_mask_{1}.png"),
    ],
)
def test_each_structure_may_have_files_of_its_own(name):
    written = cases(2)
    rows = [f"images/{n}.png,{name.format(n, 'cup')}|{name.format(n, 'disc')}" for n in range(6)]
    for number, (image, mask) in enumerate(written):
        save(f"data/images/{number}.png", image)
        for label, structure in enumerate(("cup", "disc"), 1):
            save("data/" + name.format(number, structure), Image.fromarray(mask == label))
    assert assert_reads([mask for _, mask in written]).classes == ("background", "cup", "disc")
    Path("data/list.csv").write_text("\n".join(["path,mask", *rows]))
    assert_reads([mask for _, mask in written], "data/list.csv")
    save("data/" + name.format(0, "disc"), Image.fromarray(written[0][1] > 0))
    with pytest.raises(InputError, match=r"cup.*disc.* give one pixel two structures"):
        masks_read("data")


@pytest.mark.parametrize(
    "labels", [{"background": 0, "vein": 1, "artery": 2}, {"0": "bg", "1": "vein", "2": "artery"}]
)
def test_dataset_json_names_the_structures(labels):
    expected = write("imagesTr/c{}_0000.png", "labelsTr/c{}.png", structures=2)
    save("data/imagesTs/c9_0000.png", cases()[0][0])
    Path("data/dataset.json").write_text(json.dumps({"labels": labels}), encoding="utf-8-sig")
    split = assert_reads(expected)
    assert split.classes == ("background", "vein", "artery")
    assert "skipped 1 images in imagesTs" in said(split)


@pytest.mark.parametrize("number", [1.5, float("inf"), None, -1, [1, 2]])
def test_a_label_in_dataset_json_needs_one_whole_number(number):
    write("imagesTr/c{}_0000.png", "labelsTr/c{}.png")
    Path("data/dataset.json").write_text(json.dumps({"labels": {"background": 0, "vein": number}}))
    with pytest.raises(InputError, match=r"labels in dataset\.json: .*'vein'"):
        masks_read("data")


def test_nnunets_channels_are_joined():
    expected = write("imagesTr/c{}_0000.png", "labelsTr/c{}.png")
    for number in range(6):
        save(f"data/imagesTr/c{number}_0001.png", np.full((20, 24), 77, np.uint8))
    pixels = assert_reads(expected).clients["c00"]["train"].cache.pixels
    assert (pixels[..., 1] == 77).all() and not pixels[..., 2].any()
    Path("data/imagesTr/c2_0001.png").unlink()
    with pytest.raises(InputError, match=r"lack one of the channels 0000, 0001: c2\."):
        masks_read("data")


def test_a_manifest_names_the_masks():
    expected = write("x/{}.png", "y/{}.png")
    rows = [f"x/{number}.png,y\\{number}.png" for number in range(6)]
    rows[0] += " | y/1.png"
    Path("data/list.csv").write_text("\n".join(["image,label", *rows]))
    with pytest.raises(InputError) as refusal:
        masks_read("data/list.csv")
    assert_reads(
        [expected[0] | expected[1], *expected[1:]], "data/list.csv", **suggested(refusal.value)
    )


def test_a_manifests_mask_is_never_the_image_itself():
    write("x/{}.png", "y/{}.png")
    Path("data/x/list.csv").write_text("path,mask\n0.png,0.png\n")
    with pytest.raises(InputError, match="is the image itself"):
        masks_read("data/x/list.csv")


def changed(pixels, name="2.png"):
    def change():
        Path("data/masks/2.png").unlink()
        save(f"data/masks/{name}", pixels)

    return change


SQUARE = np.pad(np.ones((12, 12), np.uint8), ((4, 4), (6, 6)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (Path("data/masks/2.png").unlink, r"have no mask.*\nimages/2.png"),
        (changed(SQUARE.T.copy()), r"masks/2.png is 20 x 24, and images/2.png is 24 x 20"),
        (changed(255 * SQUARE), r"value 1 \(masks/0.png.*255 \(masks/2.png\).*could be"),
        (changed(SQUARE, "2.jpg"), r"2.jpg: it is a JPEG that is not black and white"),
        (changed(128 * SQUARE, "2.jpg"), r"2.jpg: it is a JPEG that is not black and white"),
        (changed(in_colours((0, 0, 0), (255, 0, 0))(SQUARE)), r"colours \(masks/2.png\)"),
        (changed(SQUARE / np.float32(2), "2.tif"), r"2.tif: .*whole numbers"),
        (changed(np.arange(480).reshape(20, 24).astype(np.uint8)), r"2.png: .*is an image"),
        (lambda: save("data/masks/2.tif", SQUARE), r"masks/2.png, masks/2.tif .*versions"),
        (lambda: save("data/masks_old/2.png", SQUARE), r"cannot tell .*masks_old/2.png"),
        (lambda: Path("data/masks/2.png").write_text("x"), r"masks/2.png: not a PNG"),
    ],
)
def test_a_fault_names_its_files(change, message):
    write("images/{}.png", "masks/{}.png")
    change()
    with pytest.raises(InputError, match=message):
        masks_read("data")


def test_skip_unreadable_leaves_out_images_whose_masks_are_missing_or_damaged():
    expected = write("images/{}.png", "masks/{}.png")
    Path("data/masks/0.png").rename("data/masks/9.png")
    Path("data/masks/1.png").write_text("x")
    warnings = "\n".join(assert_reads(expected[2:], skip_unreadable=True).warnings)
    assert all(name in warnings for name in ("images/0.png", "masks/1.png", "masks/9.png"))


def test_inverted_masks_get_a_warning():
    write("images/{}.png", "masks/{}.png", lambda mask: 255 - 255 * mask)
    assert "may be inverted: masks/0.png" in masks_read("data")[0].warnings[0]


@pytest.mark.parametrize("classes", ["cup,disc", "background,cup,disc"])
def test_classes_names_the_structures_with_or_without_the_background(classes):
    expected = write("images/{}.png", "masks/{}.png", structures=2)
    assert assert_reads(expected, classes=classes).classes == ("background", "cup", "disc")


def test_two_names_for_one_structure_are_refused():
    write("images/{}.png", "masks/{}.png")
    with pytest.raises(InputError, match="names two structures, and the masks have one"):
        masks_read("data", classes="healthy,tumour")


def test_a_changed_mask_is_read_again_and_changes_the_fingerprint():
    expected = write("images/{}.png", "masks/{}.png")
    before = masks_read("data")[0].clients["c00"]
    hashes = [part.fingerprint() for part in before.values()]
    save("data/masks/0.png", SQUARE)
    after = assert_reads([SQUARE, *expected[1:]]).clients["c00"]
    assert [part.fingerprint() for part in after.values()] != hashes


def test_resizing_a_mask_makes_no_label_that_it_lacks():
    expected = write("images/{}.png", "masks/{}.png", lambda mask: 3 * mask)
    split, _ = masks_read("data", classes="a,b,c")
    resized = split.clients["c00"]["train"].mask(0, split.classes, (16, 16))
    nearest = Image.fromarray(3 * expected[0]).resize((16, 16), Image.Resampling.NEAREST)
    assert resized.tolist() == np.array(nearest).tolist()


def test_classification_refuses_masks_and_offers_segmentation():
    write("images/{}.png", "masks/{}.png")
    with pytest.raises(InputError, match="give `--task segmentation`"):
        split_of(data="data")


def test_a_structure_may_be_spelt_in_another_case_at_each_site():
    for site, tumour in (("a", "Tumour"), ("b", "tumour")):
        for number, (image, mask) in enumerate(cases(2)):
            save(f"data/{site}/images/{number}.png", image)
            save(f"data/{site}/masks/liver/{number}.png", Image.fromarray(mask == 1))
            save(f"data/{site}/masks/{tumour}/{number}.png", Image.fromarray(mask == 2))
    assert len(masks_read("data")[0].classes) == 3


def test_masks_that_were_each_scaled_by_their_own_maximum_get_a_warning():
    write("images/{}.png", "masks/{}.png", in_colours(0, 127, 255), structures=2)
    save("data/masks/2.png", 255 * SQUARE)
    assert "another structure in masks/2.png" in masks_read("data")[0].warnings[0]


def test_an_image_that_exif_turns_gets_a_warning():
    write("images/{}.png", "masks/{}.png")
    exif = Image.Exif()
    exif[274] = 3
    save("data/images/2.png", cases()[2][0], exif=exif)
    assert "EXIF tags: images/2.png" in masks_read("data")[0].warnings[0]

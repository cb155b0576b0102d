import io

import numpy as np
import pytest
from PIL import Image
from samples import split_of, write_classes

from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.decoding.images import decode

RAMP = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4


def decoded(image, form, bit_depth=16, **options):
    image.save(file := io.BytesIO(), form, **options)
    return np.asarray(decode(io.BytesIO(file.getvalue()), IntensityScaling(bit_depth)).image)


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_never_clipped(form):
    assert np.array_equal(
        decoded(Image.fromarray(RAMP.astype(np.uint16) * 257), form)[..., 0], RAMP
    )
    twelve = Image.fromarray((RAMP * (4095 / 255)).round().astype(np.uint16))
    assert np.array_equal(decoded(twelve, form, bit_depth=12)[..., 0], RAMP)
    with pytest.raises(Exception, match="outside the 0 to 255"):
        decoded(twelve, form, bit_depth=8)


def test_dark_sixteen_bit_images_are_pointed_out(tmp_path):
    write_classes(tmp_path / "data")
    Image.fromarray(RAMP.astype(np.uint16) * 16).save(tmp_path / "data/bar/deep.png")
    assert "Set bit-depth = 12" in split_of(data="data", clients=2).warnings[0]


def test_a_cmyk_jpeg_keeps_its_colours():
    assert (
        abs(
            decoded(Image.new("RGB", (8, 8), (200, 40, 90)).convert("CMYK"), "JPEG")
            - np.array([200, 40, 90])
        ).max()
        < 4
    )

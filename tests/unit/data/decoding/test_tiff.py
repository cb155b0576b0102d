import io

import numpy as np
import pytest
import tifffile

from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.decoding.images import decode

TWELVE_BITS = np.array([[0, 1365, 4095]], np.uint16)
TAG = [(281, "H", 1, 4095)]  # MaxSampleValue


@pytest.mark.parametrize(
    ("values", "options", "greys", "expected"),
    [
        (TWELVE_BITS * 16, {"photometric": "miniswhite"}, {}, [255, 170, 0]),
        (np.array([[0, 85, 255]], np.uint8), {"photometric": "miniswhite"}, {}, [255, 170, 0]),
        (TWELVE_BITS, {"extratags": TAG}, {}, [0, 85, 255]),
        (np.dstack([TWELVE_BITS] * 3), {"photometric": "rgb"}, {"bit_depth": 12}, [0, 85, 255]),
        (
            np.dstack([TWELVE_BITS] * 3),
            {"photometric": "rgb"},
            {"window": (2048, 4096)},
            [0, 85, 255],
        ),
        (
            np.stack([TWELVE_BITS * 16] * 3),
            {"photometric": "rgb", "planarconfig": 2},
            {},
            [0, 85, 255],
        ),
    ],
)
def test_a_tiffs_tags_say_what_is_black_and_white(values, options, greys, expected):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    file.seek(0)
    pixels = np.asarray(decode(file, IntensityScaling(**greys)).image)
    assert pixels[0, :, 0].tolist() == pytest.approx(expected, abs=1)

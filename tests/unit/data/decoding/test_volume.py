"""Grids and grey levels, against values worked out by hand."""

import sys

import numpy as np
import pytest
from volumes import AFFINE, VALUES, reoriented

from fl_sim.data.decoding.decoded import MissingDecoderError, UnreadableImageError
from fl_sim.data.decoding.volume import Grid, Volume, check_volume_size, grey_levels, looks_like_ct

GRID = Grid(VALUES.shape, AFFINE)
HOUNSFIELD = [-1000, -160, 40, 239, 1000]
SOFT_TISSUE = [0, 0, 128, 255, 255]  # 255 * (value + 160) / 399
LUNG = [60, 202, 236, 255, 255]  # 255 * (value + 1350) / 1499
PERCENTILES = [0, 107, 133, 158, 255]  # between -983.2 and 984.78


def levels(values, window=None, are_ct=(), **facts):
    values = np.reshape(values, (1, 1, -1, 1))
    return grey_levels(Volume(values, GRID, **facts), window, are_ct).ravel().tolist()


def test_a_canonical_grid_runs_right_anterior_and_superior():
    values, affine = reoriented(VALUES, AFFINE, (2, 0, 1), (True, False, True))
    grid = Grid(values.shape, affine)
    assert grid.spacing == (3, 0.5, 0.75)
    assert grid.canonical().shape == (4, 5, 6)
    np.testing.assert_allclose(grid.canonical().affine, AFFINE)


@pytest.mark.parametrize(
    ("entry", "change", "expected"),
    [((0, 3), 0.001, True), ((0, 3), 0.25, False), ((2, 2), 0.03, False), ((1, 2), 0.03, False)],
)
def test_grids_match_only_if_every_voxel_is_in_the_same_place(entry, change, expected):
    affine = AFFINE.copy()
    affine[entry] += change
    assert GRID.matches(Grid(VALUES.shape, affine)) is expected


def test_grids_of_different_sizes_do_not_match():
    assert not GRID.matches(Grid((4, 5, 7), AFFINE))


def test_without_nibabel_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(MissingDecoderError, match="extra `nifti`"):
        GRID.canonical()


def test_the_size_limit_counts_all_channels():
    check_volume_size((1024, 1024, 512), 1)
    with pytest.raises(UnreadableImageError, match="in 2 channels is over the limit"):
        check_volume_size((1024, 1024, 512), 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"is_ct": True}, SOFT_TISSUE),
        ({"is_ct": True, "window": (-600, 1500)}, LUNG),
        ({"is_ct": True, "is_inverted": True}, [255, 255, 127, 0, 0]),
        ({"is_ct": False, "window": (-600, 1500)}, PERCENTILES),
        ({"is_ct": False, "are_ct": [True]}, SOFT_TISSUE),
        ({"is_ct": False, "are_ct": [None]}, PERCENTILES),
        ({"is_ct": True, "are_ct": [False]}, PERCENTILES),
        ({}, SOFT_TISSUE),
    ],
)
def test_only_ct_is_windowed(options, expected):
    assert levels(HOUNSFIELD, **options) == expected


def test_an_unknown_modality_gets_a_window_that_is_given():
    assert levels([0, 100, 300], (128, 256)) == [0, 100, 255]


def test_each_channel_is_scaled_between_its_own_percentiles():
    ramp = np.array([-500, *np.linspace(0, 255, 199), 9000])  # the percentiles are 0 and 255
    values = np.stack([ramp, 10 * ramp + 7], axis=-1)[None, None]
    scaled = grey_levels(Volume(values, GRID, is_ct=False), None)
    assert scaled.dtype == np.uint8
    for channel in np.moveaxis(scaled[0, 0], -1, 0):
        np.testing.assert_allclose(channel, ramp.clip(0, 255), atol=0.501)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7] * 3, [0] * 3),
        ([0] * 999 + [3], [0] * 999 + [255]),
        ([np.nan] * 3, [0] * 3),
        ([np.nan, -np.inf, 5, 6, 10, np.inf], [0, 0, 0, 51, 255, 255]),
        (np.int16([-30000, 30000]), [0, 255]),
    ],
)
def test_empty_and_extreme_volumes_keep_what_contrast_they_have(values, expected):
    assert levels(values) == expected


def test_hounsfield_units_are_told_from_mri():
    rng = np.random.default_rng(0)
    ct = np.concatenate([rng.normal(-1000, 20, 300), rng.normal(40, 60, 500), [-3024] * 200])
    assert looks_like_ct(ct)
    assert not looks_like_ct(rng.integers(0, 3000, 1000).astype(np.uint16))
    assert not looks_like_ct(rng.normal(0, 1, 1000))
    assert not looks_like_ct(rng.uniform(-4096, 4096, 1000))  # a phase map

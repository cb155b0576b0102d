"""Writing the masks that `fl-sim predict` makes, each under its input's name and on its grid."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.decoding.masks import PALETTE
from fl_sim.data.decoding.nifti import labels_as_nifti
from fl_sim.data.decoding.slices import stacked
from fl_sim.data.sources.examples import is_volume
from fl_sim.export.inputs import Input
from fl_sim.io.files import replacing, require_unused
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key

_CUBIC_MM_PER_ML = 1000


def mask_paths(out: Path, inputs: list[Input]) -> dict[str, Path]:
    """Choose a mask's file in a new folder for each input, by the input's name."""
    require_unused(out)
    paths: dict[str, Path] = {}
    owners: dict[str, str] = {}
    for file, stem in inputs:
        path = paths[file.name] = out / (stem + (".nii.gz" if is_volume(file) else ".png"))
        other = owners.setdefault(name_key(str(path)), file.name)
        if other != file.name:
            raise InputError(
                f"{other} and {file.name} would both get the mask {path}. Give a folder that "
                "holds both, or predict them apart."
            )
    return paths


def write_mask(
    path: Path, slices: np.ndarray, traits: ImageTraits, classes: Sequence[str]
) -> dict[str, object]:
    """Write one example's mask, and return its file and each structure's size, by column."""
    numbers = _label_numbers(classes)
    counts = np.sum([np.bincount(one.ravel(), minlength=len(classes)) for one in slices], axis=0)
    with replacing(path) as partial:
        if traits.grid:
            partial.write_bytes(labels_as_nifti(stacked(numbers[slices], traits.axis), traits.grid))
        else:
            _picture(numbers[slices[0]], numbers).save(partial, "PNG")
    unit, sizes = "pixels", counts.tolist()
    if traits.grid:
        voxel = abs(np.linalg.det(traits.grid.affine[:3, :3])) / _CUBIC_MM_PER_ML
        unit, sizes = "millilitres", (counts * voxel).round(3).tolist()
    by_structure = zip(classes[1:], sizes[1:], strict=True)
    return {"mask": str(path)} | {f"{unit} of {name}": size for name, size in by_structure}


def _label_numbers(classes: Sequence[str]) -> np.ndarray:
    """Give each class the number that the training masks had for it, or else its position."""
    are_numbers = all(name.isdecimal() and int(name) < 256 for name in classes)
    return np.array(list(map(int, classes)) if are_numbers else range(len(classes)), np.uint8)


def _picture(labels: np.ndarray, numbers: np.ndarray) -> Image.Image:
    """Make a picture whose values are the labels, with a palette so that a viewer shows them."""
    palette = np.zeros((256, 3), np.uint8)
    palette[numbers] = PALETTE[: len(numbers)] if len(numbers) > 2 else [[0] * 3, [255] * 3]
    picture = Image.fromarray(labels)
    picture.putpalette(palette.tobytes())
    return picture

"""Writing the masks that `fl-sim predict` makes, each under its image's name and at its size."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fl_sim.data.decoding.masks import PALETTE
from fl_sim.data.sources.file_search import without_image_suffix
from fl_sim.io.files import replacing, require_unused
from fl_sim.tasks.task import Columns
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key


def mask_paths(out: Path, names: dict[str, str]) -> dict[str, Path]:
    """Choose each file's mask in a new folder. `names` has each file's path within its folder."""
    require_unused(out)
    paths = {file: out / f"{without_image_suffix(name)}.png" for file, name in names.items()}
    owners: dict[str, str] = {}
    for file, path in paths.items():
        other = owners.setdefault(name_key(str(path)), file)
        if other != file:
            raise InputError(
                f"{other} and {file} would both get the mask {path}. Give a folder that holds "
                "both, or predict them apart."
            )
    return paths


def label_numbers(classes: Sequence[str]) -> np.ndarray:
    """Give each class the number that the training masks had for it, or else its position."""
    are_numbers = all(name.isdecimal() and int(name) < 256 for name in classes)
    return np.array(list(map(int, classes)) if are_numbers else range(len(classes)), np.uint8)


def write_masks(paths: list[Path], masks: Iterable[np.ndarray], classes: Sequence[str]) -> Columns:
    """Write some masks, and return columns with their files and each structure's area."""
    areas = []
    for path, mask in zip(paths, masks, strict=True):
        _write_png(path, mask, classes)
        areas.append(np.bincount(mask.ravel(), minlength=len(classes)))
    columns: Columns = {"mask": list(map(str, paths))}
    for name, column in zip(classes[1:], np.transpose(areas)[1:].tolist(), strict=True):
        columns[f"pixels of {name}"] = column
    return columns


def _write_png(path: Path, mask: np.ndarray, classes: Sequence[str]) -> None:
    """Write a PNG whose values are the labels, with a palette so that a viewer shows them."""
    numbers = label_numbers(classes)
    palette = np.zeros((256, 3), np.uint8)
    palette[numbers] = PALETTE[: len(classes)] if len(classes) > 2 else [[0] * 3, [255] * 3]
    picture = Image.fromarray(numbers[mask])
    picture.putpalette(palette.tobytes())
    with replacing(path) as partial:
        picture.save(partial, "PNG")

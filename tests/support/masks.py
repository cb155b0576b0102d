"""Small images with masks, and the scores of masks by their plain definitions."""

from pathlib import Path

import numpy as np
from PIL import Image
from samples import TINY, split_of

SEGMENTING = TINY | {"task": "segmentation", "method": "fedavg", "image_size": 16, "out": "run"}


def drawn(rng, structures=1, size=(20, 24), empty=False):
    """An image in which each structure is a rectangle of its own colour, and its mask."""
    mask = np.zeros(size, np.uint8)
    for label in range(1, 1 + structures * (not empty)):
        top, left = rng.integers(1, size[0] - 9), rng.integers(1, size[1] - 9)
        mask[top : top + rng.integers(5, 9), left : left + rng.integers(5, 9)] = label
    colours = np.array([(40, 40, 40), (220, 60, 60), (60, 220, 60)])
    return (colours[mask] + rng.integers(0, 30, (*size, 3))).astype(np.uint8), mask


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_sites(root, sites="abc", each=16, structures=1):
    """Write <site>/images and <site>/masks, of several sizes, and a manifest with patients."""
    rows = ["path,mask,client,group,sex"]
    for site in sites:
        rng = np.random.default_rng(ord(site))
        for number in range(each):
            size = (20 + number % 3 * 4, 24)
            image, mask = drawn(rng, structures, size, empty=number % 4 == 3)
            paths = [f"{site}/{kind}/{number}.png" for kind in ("images", "masks")]
            save(Path(root, paths[0]), image)
            save(Path(root, paths[1]), mask)
            rows.append(",".join([*paths, site, f"{site}{number // 2}", "FM"[number // 2 % 2]]))
    Path(root, "all.csv").write_text("\n".join(rows) + "\n")
    return Path(root)


def masks_read(data, **settings):
    """Return the split of some data, and each image's mask as it was read, in the files' order."""
    given = SEGMENTING | {"data": data, "partition": "iid", "clients": 1, "min_samples": 1}
    split = split_of(**given | settings)
    images = next(iter(split.clients.values()))["train"]
    return split, [images.mask(row, split.classes) for row in range(images.cache.starts[-1])]


def dice(predicted, true):
    return 200 * (predicted & true).sum() / (predicted.sum() + true.sum())

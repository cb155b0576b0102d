"""From the `data` setting to a cache of its images."""

from pathlib import Path

from fl_sim.basics import limits
from fl_sim.basics.errors import InputError, suggestion
from fl_sim.data.cache import ImageCache, cached
from fl_sim.data.folders import folder_source
from fl_sim.data.image_files import Decoding
from fl_sim.data.manifests import manifest_source
from fl_sim.data.named import named_source
from fl_sim.data.npz import npz_source
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import is_named_data

_COMMON_NAMES = ("digits", "cifar10", "cifar100", "breastmnist", "organamnist")


def open_images(data: str, decoding: Decoding, settings: Settings) -> ImageCache:
    """Arrays are stored at their own size, and image files as `decoding` says."""
    path, suffix = Path(data), Path(data).suffix.lower()
    identity: object = (data, decoding.key)
    if not data:
        raise InputError("`data` is empty. Give the path of your images with --data.")
    if is_named_data(data):
        root = (
            Path(settings.data_root) if settings.data_root else settings.cache_folder / "downloads"
        )
        source, identity = named_source(data, root), (data, str(root))
    elif not path.exists():
        hint = (
            "" if suffix else f" If you meant a named set: {suggestion(path.name, _COMMON_NAMES)}"
        )
        raise InputError(f"the data {path} does not exist.{hint}")
    elif path.is_dir() or suffix == ".zip":
        source = folder_source(path, decoding)
    elif suffix == ".npz":
        source, identity = npz_source(path), data
    elif suffix in (".csv", ".tsv", ".txt"):
        source = manifest_source(path, decoding)
    else:
        raise InputError(
            f"the data {path} is not a folder, a .zip, an .npz file or a CSV manifest."
        )
    images = cached(source, identity, settings.cache_folder)
    if len(images.classes) > limits.CLASSES:
        raise InputError(
            f"{data} has {len(images.classes):,} classes; the limit is {limits.CLASSES:,}."
        )
    return images

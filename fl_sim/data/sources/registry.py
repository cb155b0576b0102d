"""Opening the setting `data`, whatever kind of source it names, as a cache of images."""

from functools import partial
from pathlib import Path

from fl_sim.data.cache import ImageCache, cached
from fl_sim.data.sources.image_files import Decoding, from_files
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import Entries, Source
from fl_sim.data.sources.manifests import manifest_entries
from fl_sim.data.sources.masks import with_masks
from fl_sim.data.sources.named import named_source
from fl_sim.data.sources.npz import npz_source
from fl_sim.io.tables import TABLE_SUFFIXES
from fl_sim.settings.fields import Settings
from fl_sim.settings.spelling import dashed
from fl_sim.settings.values import is_named_data
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, suggestion

_COMMON_NAMES = ("digits", "cifar10", "cifar100", "breastmnist", "organamnist")
LAYOUT_KEYS = ("columns", "image_root", "exclude")


def open_images(
    data: str, decoding: Decoding, settings: Settings, reader: LabelReader
) -> ImageCache:
    """Cache the data. Arrays are stored at their own size, and image files as `decoding` says."""
    source, identity = _open_source(data, decoding, settings, reader)
    # Runs that read one source in two ways must not delete each other's cache.
    options = settings.model_dump(
        include={*LAYOUT_KEYS, "task", "skip_unreadable", "slices", "axes"}, exclude_defaults=True
    )
    images = cached(source, (identity, options) if options else identity, settings.cache_folder)
    if len(images.classes) > limits.CLASSES:
        raise InputError(
            f"{data} has {len(images.classes):,} classes; the limit is {limits.CLASSES:,}."
        )
    return images


def _open_source(
    data: str, decoding: Decoding, settings: Settings, reader: LabelReader
) -> tuple[Source, tuple[str, str] | str]:
    """Return the source that `data` names, and the identity of its cache."""
    if not data:
        raise InputError("`data` is empty. Give the path of your images with --data.")
    if is_named_data(data):
        root = Path(settings.data_root or settings.cache_folder / "downloads")
        _check_arrays(data, settings, reader)
        return named_source(data, root, reader, decoding.slicing), (data, str(root))
    path = Path(data)
    if not path.exists():
        message = f"the data {path} does not exist."
        if not path.suffix:
            message += f" If you meant a named set: {suggestion(path.name, _COMMON_NAMES)}"
        raise InputError(message)
    entries = listed_files(data, settings, reader)
    if entries:
        open_files = partial(from_files, path, decoding=decoding, settings=settings, reader=reader)
        if entries.masks:
            return with_masks(open_files, entries, settings.skip_unreadable), (data, decoding.key)
        return open_files(entries), (data, decoding.key)
    if path.suffix.lower() == ".npz":
        _check_arrays(data, settings, reader)
        return npz_source(path, reader, decoding.slicing), data
    raise InputError(
        f"the data {path} is not a folder, a .zip, an .npz file, or a CSV or .xlsx manifest. "
        "If it is a table in plain text, rename it to end in .csv."
    )


def listed_files(data: str, settings: Settings, reader: LabelReader) -> Entries | None:
    """List the images of a folder, a zip file or a manifest. Return None for arrays."""
    path = Path(data)
    if is_named_data(data):
        return None
    for role in {"label", "mask"} & settings.columns.keys() - {reader.target_role}:
        remedy = " To train on masks, give `--task segmentation`." if role == "mask" else ""
        raise InputError(f"`columns` names a {role}, and the task is {reader.name}.{remedy}")
    if path.is_dir() or path.suffix.lower() == ".zip":
        return reader.list_folders(path, settings)
    is_table = path.suffix.lower() in ("", *TABLE_SUFFIXES)  # FLamby's tables have no suffix
    return manifest_entries(path, settings, reader) if is_table else None


def _check_arrays(data: str, settings: Settings, reader: LabelReader) -> None:
    reader.check_arrays(data)
    for key in LAYOUT_KEYS:
        if getattr(settings, key):
            raise InputError(f"`{dashed(key)}` is for image files, and {data} holds arrays.")

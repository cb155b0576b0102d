"""Pairing the images in a folder with their masks, by their folders and their names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fl_sim.data.checks.names import MASK_AFFIX, MASK_FOLDER, means_images, split_meant
from fl_sim.data.partitions.samples import TEST, UNDECIDED
from fl_sim.data.sources.file_search import without_image_suffix
from fl_sim.data.sources.listing import ImageFile, MaskFile
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, path_parts, unify

_IMAGE_AFFIX = re.compile(r"[ _.-](images?|img)$|^(images?|img)[ _.-]", re.IGNORECASE)
_LAST_PART = re.compile(r"(.+)[ _.-]([^ _.-]+)")
_MASK_WORD = re.compile(r"masks?|labels?|annotations?|gt|ground[ _-]?truths?", re.IGNORECASE)
_MASK_WITHIN = re.compile(r"[ _.-]mask[ _.-]", re.IGNORECASE)
_NNUNET_SPLIT = re.compile(r"(?:images|labels)(tr|ts)", re.IGNORECASE)

Folders = tuple[str, ...]


class _Place(NamedTuple):
    """Where a file is, apart from the one folder that says whether it is an image or a mask."""

    above: Folders
    below: Folders
    stem: str


@dataclass
class Pairs:
    """Each image's masks, by the image's name, and the masks that belong to none."""

    masks: dict[str, list[MaskFile]] = field(default_factory=dict)
    orphans: list[str] = field(default_factory=list)
    site_folders: dict[str, Folders] = field(default_factory=dict)
    """The folders above those that tell images from masks, without splits."""


def separate(files: list[ImageFile]) -> tuple[list[ImageFile], list[ImageFile]]:
    """Tell the images from the masks: by their folders if any holds masks, or else by name."""
    shared = _count_shared_folders(files)
    masks = [file for file in files if _mask_level(_folders(file), shared) is not None]
    masks = masks or [file for file in files if _is_named_as_mask(stem_of(file))]
    names = {file.name for file in masks}
    return [file for file in files if file.name not in names], masks


def pair(images: list[ImageFile], masks: list[ImageFile], stems: dict[str, str]) -> Pairs:
    """Find each mask's image. `stems` has the images whose stems are not those of their names."""
    shared = _count_shared_folders([*images, *masks])
    index: dict[_Place, list[ImageFile]] = {}
    for image in images:
        for place in _places_of_image(image, stems.get(image.name) or stem_of(image)):
            index.setdefault(place, []).append(image)
    pairs = Pairs()
    for mask in masks:
        for place, structure in _places_of_mask(mask, shared):
            found = [image for image in index.get(place, ()) if _same_split(image, mask)]
            if len(found) > 1:
                raise InputError(
                    f"{mask.name} could be the mask of {listing(file.name for file in found)}. "
                    "Leave the others out with `exclude`, or pair them in a manifest."
                )
            if found:
                pairs.masks.setdefault(found[0].name, []).append(MaskFile(mask, structure))
                sites = [name for name in place.above[shared:] if split_meant(name) is None]
                pairs.site_folders[found[0].name] = tuple(sites)
                break
        else:
            pairs.orphans.append(mask.name)
    return pairs


def with_structures(by_image: list[tuple[MaskFile, ...]]) -> list[tuple[MaskFile, ...]]:
    """Name structures after the folders, or the ends of names, in which an image's masks differ.

    Only files that differ in nothing but a number are taken for pieces of one structure.
    """
    if not any(one.structure for masks in by_image for one in masks):
        for name_of in (_folder_name, _last_word):
            if any(len({name_of(one.file) for one in masks}) > 1 for masks in by_image):
                by_image = [
                    tuple(MaskFile(one.file, name_of(one.file)) for one in own) for own in by_image
                ]
                break
    for masks in by_image:
        _refuse_versions(masks)
    spellings = iter(unify([one.structure for masks in by_image for one in masks]))
    return [tuple(one._replace(structure=next(spellings)) for one in masks) for masks in by_image]


def _refuse_versions(masks: tuple[MaskFile, ...]) -> None:
    """Refuse files of one name, which are not pieces, unless they are of different structures."""
    if len({(name_key(stem_of(one.file)), one.structure) for one in masks}) < len(masks):
        raise InputError(
            f"{listing(one.file.name for one in masks)} are masks of one image, and may be "
            "versions of each other. Leave all but one out with `exclude`."
        )


def _folder_name(file: ImageFile) -> str:
    folder = ["", *path_parts(file.name)][-2]
    return _MASK_WORD.sub("", folder).strip(" _-")


def _last_word(file: ImageFile) -> str:
    stem = MASK_AFFIX.sub("", stem_of(file))
    parts = _LAST_PART.fullmatch(stem)
    word = parts[2] if parts else stem
    return word if word.isalpha() else ""


def split_of(file: ImageFile) -> int:
    """Find the split that a file's folders name. nnU-Net's imagesTr is still to be divided."""
    for folder in _folders(file):
        nnunet = _NNUNET_SPLIT.fullmatch(folder)
        if nnunet:
            return TEST if nnunet[1].lower() == "ts" else UNDECIDED
        code = split_meant(_MASK_WORD.sub("", folder) or folder)
        if code is not None:
            return code
    return UNDECIDED


def stem_of(file: ImageFile) -> str:
    return without_image_suffix(file.name.rpartition("/")[2])


def _is_named_as_mask(stem: str) -> bool:
    return bool(MASK_AFFIX.search(stem) or _MASK_WITHIN.search(stem))


def _folders(file: ImageFile) -> Folders:
    return tuple(file.name.split("/")[:-1])


def _count_shared_folders(files: list[ImageFile]) -> int:
    """Count the top folders that hold every file. Their names, such as Kvasir-SEG, say nothing."""
    count = 0
    for names in zip(*map(_folders, files), strict=False):
        if len(set(names)) > 1:
            break
        count += 1
    return count


def _mask_level(folders: Folders, shared: int) -> int | None:
    """Find the innermost folder that is named for masks, unless one for images is inside it."""
    for level in reversed(range(shared, len(folders))):
        if MASK_FOLDER.fullmatch(folders[level]):
            return level
        if means_images(folders[level]):
            return None
    return None


def _places_of_image(image: ImageFile, stem: str) -> set[_Place]:
    folders = _folders(image)
    places = set()
    for key in (name_key(stem), name_key(_IMAGE_AFFIX.sub("", stem))):
        places.add(_Place(folders, (), key))
        places |= {_Place(folders[:at], folders[at + 1 :], key) for at in range(len(folders))}
    return places


def _places_of_mask(mask: ImageFile, shared: int) -> Iterator[tuple[_Place, str]]:
    """Yield where a mask's image may be, most literal first, with the structure that implies."""
    folders, stem = _folders(mask), stem_of(mask)
    level = _mask_level(folders, shared)
    above = folders if level is None else folders[:level]
    below = () if level is None else folders[level + 1 :]
    plain = MASK_AFFIX.sub("", stem)
    for name in (stem, plain):
        yield _Place(above, below, name_key(name)), ""
        if below:  # a folder for each structure, as in masks/liver/
            yield _Place(above, below[:-1], name_key(name)), below[-1]
    if below:  # a folder for each image, as in masks/case1/liver.png
        yield _Place(above, below[:-1], name_key(below[-1])), _structure_named(plain)
    parts = _LAST_PART.fullmatch(plain)
    if parts:  # as in case1_liver.png
        yield (
            _Place(above, below, name_key(MASK_AFFIX.sub("", parts[1]))),
            _structure_named(parts[2]),
        )


def _structure_named(text: str) -> str:
    """Take a part of a name for a structure's, unless it only numbers the pieces of one."""
    return "" if text.isdecimal() else text


def _same_split(image: ImageFile, mask: ImageFile) -> bool:
    return split_of(image) == split_of(mask)

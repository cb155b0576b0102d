"""Adding masks to a source of images: reading them all, and then giving each pixel its class."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fl_sim.data.checks.masks import diagnose_pairs
from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.decoding.masks import MaskValue, StoredMask, decode_mask, from_numbers
from fl_sim.data.decoding.slices import slices_along
from fl_sim.data.decoding.volume import Grid
from fl_sim.data.sources.examples import is_volume, read_file, read_volume
from fl_sim.data.sources.listing import Entries, ImageFile, Listing, MaskFile, Source
from fl_sim.data.sources.mask_values import Numbering, number_values
from fl_sim.utils import limits
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import natural_order
from fl_sim.utils.seeds import digest

BACKGROUND = "background"
_READER_VERSION = 1
"""Raise this when a change makes files decode to other masks, so that caches are rebuilt."""


def with_masks(
    open_images: Callable[[Entries], Source], entries: Entries, may_skip: bool
) -> Source:
    """Open the entries' images, and give each the masks that its entry names."""
    assert entries.masks is not None
    by_image = entries.masks
    files = [(one.file.name, one.file.stamp, one.structure) for own in by_image for one in own]
    images = open_images(entries)

    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        reader = _MaskReader(entries.structures)
        usable = entries.only(reader.survey(by_image, may_skip))
        result, pixels = open_images(usable).read()

        def chunks() -> Iterator[np.ndarray]:
            yield from pixels
            reader.complete(result, usable)

        return result, chunks()

    stamp = digest(_READER_VERSION, images.stamp, files, entries.structures)
    return replace(images, stamp=stamp, read=read)


def _read(file: ImageFile) -> tuple[StoredMask, Grid | None]:
    if not is_volume(file):
        return read_file(file, decode_mask), None
    volume = read_volume(file)
    if volume.values.shape[3] > 1:
        raise UnreadableImageError("it has several channels, and each voxel needs one label")
    return from_numbers(volume.values[..., 0]), volume.grid


class _Surveyed(NamedTuple):
    """What is remembered of a file between its two readings."""

    structure: str
    size: tuple[int, ...]
    grid: Grid | None
    values: tuple[MaskValue, ...]
    corners: set[MaskValue]
    was_thresholded: bool


@dataclass
class _MaskReader:
    """It reads every mask twice, since a value's meaning depends on the values in the others."""

    declared: dict[int, str]
    _files: dict[str, _Surveyed] = field(default_factory=dict)
    _skipped: list[str] = field(default_factory=list)

    def survey(self, by_image: Sequence[tuple[MaskFile, ...]], may_skip: bool) -> list[int]:
        """Note each file's values, and list the images whose masks can all be read."""
        usable = []
        for row, masks in enumerate(by_image):
            problems = list(filter(None, map(self._note, masks)))
            self._skipped += problems
            if not problems:
                usable.append(row)
        if self._skipped and not (may_skip and usable):
            raise InputError(
                f"{len(self._skipped):,} of the {sum(map(len, by_image)):,} masks cannot be read. "
                "Repair them, or set `skip-unreadable`:\n" + "\n".join(self._skipped)
            )
        return usable

    def _note(self, mask: MaskFile) -> str:
        """Read one file, and return what is wrong with it, if anything."""
        try:
            (codes, values, was_thresholded), grid = _read(mask.file)
        except UnreadableImageError as error:
            return f"{mask.file.name}: {error}"
        corners = {values[code] for code in codes[np.ix_(*[[0, -1]] * codes.ndim)].flat}
        size = codes.shape if grid else codes.shape[::-1]
        self._files[mask.file.name] = _Surveyed(
            mask.structure, size, grid, values, corners, was_thresholded
        )
        return ""

    def complete(self, result: Listing, entries: Entries) -> None:
        """Give a listing its classes and its masks, once its images have been decoded."""
        assert entries.masks is not None
        by_image = [entries.masks[row] for row in result.rows]
        self._check_sizes(result, by_image)
        label_matrix = np.array([self._classes_in(masks) for masks in by_image])
        labelled = Listing.from_label_matrix(self._classes, label_matrix, result.splits)
        result.classes, result.labels = labelled.classes, labelled.labels
        result.label_matrix = labelled.label_matrix
        result.masks = map(self._label_maps, by_image, result.traits)
        result.diagnostics += self._diagnostics()
        result.diagnostics += diagnose_pairs(result.columns["path"], result.traits, by_image)

    def _check_sizes(self, result: Listing, by_image: list[tuple[MaskFile, ...]]) -> None:
        examples = zip(result.columns["path"], result.traits, by_image, strict=True)
        found = (self._mismatch(one, path, own) for path, own, masks in examples for one in masks)
        problems = list(filter(None, found))
        if problems:
            raise InputError(
                f"{len(problems):,} masks do not fit their images, so they may be rotated, "
                "cropped, resampled or of other images:\n" + "\n".join(problems)
            )
        if len({bool(traits.grid) for traits in result.traits}) > 1:
            raise InputError("some of the images are volumes and some are 2D. Leave one kind out.")

    def _mismatch(self, mask: MaskFile, path: str, image: ImageTraits) -> str:
        own, name = self._files[mask.file.name], mask.file.name
        if own.grid and image.grid and own.grid.matches(image.grid):
            return ""
        expected = image.grid.canonical().shape if image.grid else image.sizes[mask.member]
        if own.size != expected:
            sizes = [" x ".join(map(str, size)) for size in (own.size, expected)]
            return f"{name} is {sizes[0]}, and {path} is {sizes[1]}"
        return f"{name} is on another grid than {path}: their affines differ" if own.grid else ""

    @cached_property
    def _numbering(self) -> Numbering:
        files = defaultdict(list)
        for name, file in self._files.items():
            for value in file.values:
                files[value].append(name)
        return number_values(files, {0, *self.declared} if self.declared else ())

    @cached_property
    def _named_by_files(self) -> list[str]:
        """The structures, if each has files of its own."""
        files = {file.structure: name for name, file in self._files.items()}
        if len(files) < 2:
            return []
        if "" in files or max(self._numbering.numbers.values()) > 1:
            raise InputError(
                f"cannot tell whether {listing(files.values())} are masks of one structure or of "
                "several. If one is an older version or another rater's, leave it out with "
                "`exclude`. Otherwise, name each file or folder for its structure."
            )
        return natural_order(files)

    @cached_property
    def _names(self) -> dict[int, str]:
        """The name of each label number."""
        if self._named_by_files:
            return dict(enumerate([BACKGROUND, *self._named_by_files]))
        if self.declared:
            return {0: BACKGROUND} | self.declared
        return {number: str(number) for number in sorted({0, *self._numbering.numbers.values()})}

    @property
    def _classes(self) -> list[str]:
        if len(self._names) > limits.STRUCTURES + 1:
            raise InputError(
                f"the masks have {len(self._names) - 1:,} structures; the limit is "
                f"{limits.STRUCTURES}."
            )
        return list(self._names.values())

    def _classes_of(self, mask: MaskFile) -> np.ndarray:
        """Give each of a file's values its position among the classes."""
        numbers = [self._numbering.numbers[value] for value in self._files[mask.file.name].values]
        if self._named_by_files:
            return np.array(numbers, np.uint8) * (1 + self._named_by_files.index(mask.structure))
        return np.searchsorted(list(self._names), numbers).astype(np.uint8)

    def _classes_in(self, masks: tuple[MaskFile, ...]) -> np.ndarray:
        """Mark the classes that an image has. Every image counts as having the background."""
        found = [0, *(label for mask in masks for label in self._classes_of(mask))]
        return np.isin(np.arange(len(self._names)), found)

    def _label_maps(self, masks: tuple[MaskFile, ...], traits: ImageTraits) -> list[np.ndarray]:
        """Make the mask of each of an example's images, or slices."""
        if traits.grid:
            return list(slices_along(self._label_map(masks), traits.axis))
        by_member = groupby(masks, lambda mask: mask.member)
        return [self._label_map(tuple(own)) for _, own in by_member]

    def _label_map(self, masks: tuple[MaskFile, ...]) -> np.ndarray:
        """Join an image's masks into one array of positions among the classes."""
        layers = [self._classes_of(mask)[_read(mask.file)[0].codes] for mask in masks]
        joined: np.ndarray = np.maximum.reduce(layers)
        if any(((layer > 0) & (layer != joined)).any() for layer in layers):
            raise InputError(
                f"{listing(mask.file.name for mask in masks)} give one pixel two structures. Join "
                "them into one mask, in which each pixel has one label. If they are two raters' "
                "or two versions, leave one out with `exclude`."
            )
        return joined

    def _diagnostics(self) -> Iterator[Diagnostic]:
        if self._skipped:
            text = "skipped the images of masks that cannot be read:\n" + "\n".join(self._skipped)
            yield Diagnostic.warning("unreadable-masks", text)
        if self._numbering.note:
            yield Diagnostic.note("mask-values", self._numbering.note)
        if self._numbering.warning:
            yield Diagnostic.warning("scaled-masks", self._numbering.warning)
        if self._named_by_files:
            text = f"read the masks' names as the structures {listing(self._named_by_files)}."
            yield Diagnostic.note("mask-values", text)
        thresholded = sum(file.was_thresholded for file in self._files.values())
        if thresholded:
            text = f"{thresholded:,} masks are JPEGs or have soft edges, and were cut at 128."
            yield Diagnostic.note("soft-masks", text)
        numbers = self._numbering.numbers
        inverted = [name for name, own in self._files.items() if all(map(numbers.get, own.corners))]
        if inverted:
            text = (
                f"{len(inverted):,} masks have a structure in every corner, so they may be "
                f"inverted: {listing(inverted, most=3)}. The background must be 0, or black."
            )
            yield Diagnostic.warning("inverted-masks", text)

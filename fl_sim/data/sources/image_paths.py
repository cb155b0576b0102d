"""Finding the file that each row of a manifest names."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path

from fl_sim.data.checks.names import MASK_FOLDER
from fl_sim.data.sources.file_search import (
    EXCLUDED,
    diagnose_unused_patterns,
    images_under,
    matcher,
)
from fl_sim.data.sources.listing import ImageFile, Labels, MaskFile, on_disk
from fl_sim.io.tables import Table
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, path_parts

_ABSOLUTE = re.compile(r"[A-Za-z]:/|/")
_MAX_LISTED = 20


class _ImageRoot:
    """The folder in which images are looked for. It is walked only if a path leads to no file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._by_tail: dict[int, dict[tuple[str, ...], list[ImageFile]]] = {}

    def at(self, name: str) -> ImageFile | None:
        """Find the file at a path, in either of Unicode's forms for accents."""
        spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
        for spelling in dict.fromkeys(spellings):
            if os.path.isfile(os.path.join(self.path, spelling)):
                return on_disk(self.path / spelling, os.path.normpath(spelling))
        return None

    def missing(self, name: str) -> ImageFile:
        """Describe a file that is not there, so that it is named with all the others later."""
        return on_disk(self.path / name, name)

    def ending_in(self, parts: list[str]) -> list[ImageFile]:
        """List the images whose paths end in these parts, in any case, with or without a suffix."""
        depth = len(parts)
        if depth not in self._by_tail:
            index = self._by_tail[depth] = {}
            for file in self._images:
                *folders, name = map(name_key, file.name.split("/")[-depth:])
                for last in {name, re.sub(r"(\.nii)?\.[a-z]+$", "", name)}:
                    index.setdefault((*folders, last), []).append(file)
        return self._by_tail[depth].get(tuple(map(name_key, parts)), [])

    def inside(self, text: str) -> list[ImageFile]:
        """List the images in a folder that a row names, such as a study's, by its longest tail."""
        parts = path_parts(text)
        tails = (self.path.joinpath(*parts[start:]) for start in range(len(parts)))
        folder = next(filter(os.path.isdir, tails), None)
        images = images_under(folder)[0] if folder else []
        return [replace(file, name="/".join([*parts, file.name])) for file in images]

    @cached_property
    def _images(self) -> list[ImageFile]:
        return images_under(self.path)[0]


@dataclass
class Located:
    """The files that a manifest's rows name."""

    files: list[tuple[int, ImageFile]] = field(default_factory=list)
    """Each file that is not excluded, after the number of its row."""
    repeats: dict[int, int] = field(default_factory=dict)
    """For each row that names an earlier row's file or folder, that earlier row."""
    diagnostics: list[Diagnostic] = field(default_factory=list)


def locate(table: Table, settings: Settings) -> Located:
    """Find the file, or the folder of files, that each row of the column `path` names."""
    root = _ImageRoot(Path(settings.image_root or table.path.parent))
    if not root.path.exists():
        raise InputError(f"the image-root {root.path} does not exist.")
    return _Locator(table, root, settings).run()


def locate_masks(
    table: Table, written: Labels, images: Located, settings: Settings
) -> list[tuple[MaskFile, ...]]:
    """Find the masks of each located image. `written` has the paths that each row gives."""
    folders = dict.fromkeys([table.path.parent, Path(settings.image_root or table.path.parent)])
    roots = [_ImageRoot(folder) for folder in folders]
    every_path = [text for paths in written for text in paths]
    above = [_folders_above(root, every_path) for root in roots]

    def find(text: str, row: int, image: ImageFile) -> MaskFile:
        readings = (_readings(root, text, n) for root, n in zip(roots, above, strict=True))
        found = next(filter(None, chain.from_iterable(readings)), [])
        files = [file for file in found if file.location != image.location]
        if len(files) > 1:
            options = listing((file.name for file in files), most=4)
            raise table.error(row, f"the mask '{text}' could be any of {options}.")
        if found and not files:
            raise table.error(row, f"the mask '{text}' is the image itself. Give its folder too.")
        return MaskFile(replace(files[0], name=text) if files else roots[0].missing(text))

    by_row = dict(images.files)
    masks = {row: tuple(find(text, row, by_row[row]) for text in written[row]) for row in by_row}
    return [masks[row] for row, _ in images.files]


class _Locator:
    """One pass over a manifest's paths, which counts what it has to report."""

    def __init__(self, table: Table, root: _ImageRoot, settings: Settings) -> None:
        self._table, self._root, self._settings = table, root, settings
        self._is_excluded = matcher(settings.exclude)
        self._result = Located()
        self._first_rows: dict[str, int] = {}
        self._missing: list[str] = []
        self._excluded: list[str] = []
        self._folder_rows = 0
        self._mask_files = 0

    def run(self) -> Located:
        written = self._table.required_cells("path")
        above = _folders_above(self._root, written)
        for row, text in enumerate(written):
            matches = next(filter(None, _readings(self._root, text, above)), [])
            inside = [] if matches else self._root.inside(text)
            if inside:
                self._add_folder(row, inside)
            else:
                self._add_file(row, text, matches)
        self._check_files_exist()
        self._result.diagnostics = self._diagnostics(len(written))
        return self._result

    def _add_folder(self, row: int, files: list[ImageFile]) -> None:
        self._folder_rows += 1
        self._excluded += [file.name for file in files if self._is_excluded(file.name)]
        if self._claim(row, os.path.dirname(files[0].location[0])):
            kept = [file for file in files if not self._is_excluded(file.name)]
            self._result.files += [(row, file) for file in kept]

    def _add_file(self, row: int, text: str, matches: list[ImageFile]) -> None:
        names = [file.name for file in matches] or [text.replace("\\", "/")]
        excluded = list(filter(self._is_excluded, names))
        self._excluded += excluded
        if len(excluded) == len(names):
            return
        matches = [file for file in matches if file.name not in excluded]
        if len(matches) > 1:
            raise self._table.error(
                row,
                f"'{text}' could be any of {listing((file.name for file in matches), most=4)}. "
                "Narrow `image-root`, or leave the others out with `exclude`.",
            )
        file = matches[0] if matches else self._root.missing(text)
        if not self._claim(row, os.path.join(self._root.path, file.name)):
            return
        self._result.files.append((row, replace(file, name=text)))
        if not matches:
            self._missing.append(f"{text}: No such file")
        unnamed_folders = file.name.split("/")[: -len(path_parts(text))]
        if any(map(MASK_FOLDER.fullmatch, unnamed_folders)):
            self._mask_files += 1

    def _claim(self, row: int, path: str) -> bool:
        """Say whether a row is the first to name a path. If not, record it as a repeat."""
        first = self._first_rows.setdefault(path, row)
        if first != row:
            self._result.repeats[row] = first
        return first == row

    def _check_files_exist(self) -> None:
        total, missing = len(self._result.files), len(self._missing)
        if not total:
            raise InputError(f"`exclude` leaves none of the images in {self._table.path}.")
        if not missing or (self._settings.skip_unreadable and missing < total):
            return
        lines = self._missing[:_MAX_LISTED]
        if missing > _MAX_LISTED:
            lines.append("...")
        raise InputError(
            f"{missing:,} of the {total:,} images in {self._table.path} are not under "
            f"{self._root.path}. Set `image-root` to the folder that holds them, and check that no "
            "spreadsheet has dropped an id's leading zeros:\n" + "\n".join(lines)
        )

    def _diagnostics(self, rows: int) -> list[Diagnostic]:
        diagnostics = []
        left_out = rows - len({row for row, _ in self._result.files}) - len(self._result.repeats)
        if left_out:
            text = f"skipped {left_out:,} rows: {EXCLUDED}."
            diagnostics.append(Diagnostic.note("excluded-rows", text))
        if self._folder_rows:
            text = (
                f"{self._folder_rows:,} rows name a folder, "
                "so each image in it has that row's label."
            )
            diagnostics.append(Diagnostic.note("rows-of-folders", text))
        if self._mask_files and not self._settings.image_root:
            text = (
                f"{self._mask_files:,} of the files were found in a folder that is named for "
                "masks. Set `image-root` to the images' folder, and check the suffix in the "
                "manifest."
            )
            diagnostics.append(Diagnostic.warning("masks", text))
        return diagnostics + diagnose_unused_patterns(self._settings.exclude, self._excluded)


def _folders_above(root: _ImageRoot, written: list[str]) -> int:
    """Count the leading folders of all the paths that lie above the root, as CheXpert's do."""
    first, last = path_parts(min(written)), path_parts(max(written))
    pairs = zip(first[:-1], last[:-1], strict=False)
    common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    sample = [path_parts(text) for text in written[:: max(1, len(written) // 20)]]
    for count in range(common + 1):
        if any(root.at("/".join(parts[count:])) for parts in sample):
            return count
    return 0


def _readings(root: _ImageRoot, text: str, above: int) -> Iterator[list[ImageFile]]:
    """Yield the files that each reading of a path finds, from the most literal to the least."""
    parts = path_parts(text)
    with_slashes = text.replace("\\", "/")
    # A path of another machine cannot exist here, so look for its longest tail.
    starts = range(1, len(parts)) if _ABSOLUTE.match(with_slashes) else [above]
    tails = ["/".join(parts[start:]) for start in starts]
    for name in dict.fromkeys([text, with_slashes, *tails]):
        file = root.at(name)
        if file:
            yield [file]
    if parts:
        yield root.ending_in(parts)
    number = re.fullmatch(r"([0-9]+)[.,]00?", text)  # a spreadsheet may have made 7.0 of 7
    if number:
        yield root.ending_in([number[1]])

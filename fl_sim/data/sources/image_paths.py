"""From what a manifest calls each image to its file."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from fl_sim.data.checks.names import MASK_FOLDER
from fl_sim.data.sources.file_search import EXCLUDED, idle_patterns, images_under, matcher
from fl_sim.data.sources.listing import ImageFile, on_disk
from fl_sim.io.tables import Table
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key, path_parts

_ABSOLUTE = re.compile(r"[A-Za-z]:/|/")
_MOST_NAMED = 20


class _Root:
    """Where images are looked for. It is walked only if a path leads to none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._by_tail: dict[int, dict[tuple[str, ...], list[ImageFile]]] = {}

    def at(self, name: str) -> ImageFile | None:
        for spelling in dict.fromkeys(
            [name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))]
        ):
            if os.path.isfile(os.path.join(self.path, spelling)):
                return on_disk(self.path / spelling, os.path.normpath(spelling))
        return None

    def ending_in(self, parts: list[str]) -> list[ImageFile]:
        """With or without their suffix, and in any letter case."""
        if (depth := len(parts)) not in self._by_tail:
            index = self._by_tail[depth] = {}
            for file in self._images:
                *folders, name = map(name_key, file.name.split("/")[-depth:])
                for last in {name, re.sub(r"\.[a-z]+$", "", name)}:
                    index.setdefault((*folders, last), []).append(file)
        return self._by_tail[depth].get(tuple(map(name_key, parts)), [])

    def inside(self, text: str) -> list[ImageFile]:
        """List the images in the folder that a row names, as of one study, by its longest tail."""
        parts = path_parts(text)
        tails = (self.path.joinpath(*parts[at:]) for at in range(len(parts)))
        folder = next(filter(os.path.isdir, tails), None)
        images = images_under(folder)[0] if folder else []
        return [replace(file, name="/".join([*parts, file.name])) for file in images]

    @cached_property
    def _images(self) -> list[ImageFile]:
        return images_under(self.path)[0]


def locate(
    table: Table, settings: Settings
) -> tuple[list[tuple[int, ImageFile]], dict[int, int], list[Diagnostic]]:
    """Return each file that is not excluded with its row, and each repeating row with its first."""
    root = _Root(Path(settings.image_root or table.path.parent))
    if not root.path.exists():
        raise InputError(f"the image-root {root.path} does not exist.")
    written, is_excluded = table.required_cells("path"), matcher(settings.exclude)
    above = _folders_above(root, written)
    files: list[tuple[int, ImageFile]] = []
    rows: dict[str, int] = {}
    repeats: dict[int, int] = {}
    missing, excluded, masks, folders = [], [], 0, 0
    for row, text in enumerate(written):
        found = next(filter(None, _candidates(root, text, above)), [])
        inside = [] if found else root.inside(text)
        if inside:
            folders += 1
            excluded += [file.name for file in inside if is_excluded(file.name)]
            first = rows.setdefault(os.path.dirname(inside[0].location[0]), row)
            if first == row:
                files += [(row, file) for file in inside if not is_excluded(file.name)]
            else:
                repeats[row] = first
            continue
        names = [file.name for file in found] or [text.replace("\\", "/")]
        excluded += (gone := list(filter(is_excluded, names)))
        if len(gone) == len(names):
            continue
        if len(found := [file for file in found if file.name not in gone]) > 1:
            raise table.error(
                row,
                f"'{text}' could be any of {listing((file.name for file in found), most=4)}. "
                "Narrow `image-root`, or leave the others out with `exclude`.",
            )
        file = found[0] if found else on_disk(root.path / text, text)
        if (first := rows.setdefault(os.path.join(root.path, file.name), row)) != row:
            repeats[row] = first
            continue
        files.append((row, replace(file, name=text)))
        missing += [f"{text}: No such file"] * (not found)
        masks += any(map(MASK_FOLDER.fullmatch, file.name.split("/")[: -len(path_parts(text))]))
    if not files:
        raise InputError(f"`exclude` leaves none of the images in {table.path}.")
    if missing and (len(missing) == len(files) or not settings.skip_unreadable):
        raise InputError(
            f"{len(missing):,} of the {len(files):,} images in {table.path} are not under "
            f"{root.path}. Set `image-root` to the folder that holds them, and check that no "
            "spreadsheet has dropped an id's leading zeros:\n"
            + "\n".join(missing[:_MOST_NAMED] + ["..."] * (len(missing) > _MOST_NAMED))
        )
    left_out, notes = len(written) - len({row for row, _ in files}) - len(repeats), []
    if left_out:
        notes.append(Diagnostic.note("excluded-rows", f"skipped {left_out:,} rows: {EXCLUDED}."))
    if folders:
        text = f"{folders:,} rows name a folder, so each image in it has that row's label."
        notes.append(Diagnostic.note("rows-of-folders", text))
    if masks and not settings.image_root:
        text = (
            f"{masks:,} of the files were found in a folder that is named for masks. Set "
            "`image-root` to the images' folder, and check the suffix in the manifest."
        )
        notes.append(Diagnostic.warning("masks", text))
    return files, repeats, notes + idle_patterns(settings.exclude, excluded)


def _folders_above(root: _Root, written: list[str]) -> int:
    """How many folders that all the paths start with lie above the root, as CheXpert's do."""
    first, last = path_parts(min(written)), path_parts(max(written))
    shared = len(list(takewhile(bool, map(str.__eq__, first[:-1], last[:-1]))))
    some = [path_parts(text) for text in written[:: max(1, len(written) // 20)]]
    for count in range(shared + 1):
        if any(root.at("/".join(parts[count:])) for parts in some):
            return count
    return 0


def _candidates(root: _Root, text: str, above: int) -> Iterator[list[ImageFile]]:
    """From the most literal reading to the least. The first that finds anything counts."""
    parts = path_parts(text)
    # A path of another machine cannot exist here: look for its longest tail.
    starts = range(1, len(parts)) if _ABSOLUTE.match(text.replace("\\", "/")) else [above]
    spellings = (text, text.replace("\\", "/"), *("/".join(parts[at:]) for at in starts))
    for name in dict.fromkeys(spellings):
        yield [file] if (file := root.at(name)) else []
    yield root.ending_in(parts) if parts else []
    if whole := re.fullmatch(r"([0-9]+)[.,]00?", text):
        yield root.ending_in([whole[1]])

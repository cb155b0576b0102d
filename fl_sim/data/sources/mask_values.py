"""Deciding which structure each value in a set of masks stands for."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from fl_sim.data.decoding.masks import Colour, MaskValue
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, listing

Files = Mapping[MaskValue, list[str]]
"""The names of the files that have each value."""

_BLACK = (0, 0, 0)
_MIN_LEVEL_GAP = 16  # grey levels that were chosen to be seen are at least this far apart
_MAX_COLOURS = 32
_REMEDY = "Save all the masks with 0 for the background, and 1, 2 and so on for the structures."


class Numbering(NamedTuple):
    """Each value's label number, of which 0 is the background."""

    numbers: dict[MaskValue, int]
    note: str = ""
    """How the values were numbered, unless that is plain."""
    warning: str = ""


def number_values(files: Files, declared: Iterable[int] = ()) -> Numbering:
    """Number the values, or raise an InputError that names the files if there are two ways.

    `declared` has the numbers that a dataset.json gives names.
    """
    declared = set(declared)
    if _numbers_are_sound(files):
        return _by_number(files, declared)
    if all(value.colour or value.number == 0 for value in files):
        return _by_colour(files)
    coloured = [value for value in files if value.colour not in (None, _BLACK)]
    plain = [value for value in files if value.number and not value.colour]
    raise InputError(
        f"some masks have colours ({_named(files, coloured)}), and others numbers "
        f"({_named(files, plain)}), which cannot be matched.\n{_REMEDY}"
    )


def _numbers_are_sound(values: Iterable[MaskValue]) -> bool:
    """Say whether every value has a number. A palette's count if all the palettes agree."""
    values = list(values)
    if any(value.number is None for value in values):
        return False
    coloured = [value for value in values if value.colour]
    numbers = {value.number for value in coloured}
    colours = {value.colour for value in coloured}
    is_black_a_structure = any(value.colour == _BLACK and value.number for value in coloured)
    return len(coloured) == len(numbers) == len(colours) and not is_black_a_structure


def _by_number(files: Files, declared: set[int]) -> Numbering:
    stored = {value: value.number or 0 for value in files}
    levels = sorted(set(stored.values()) - {0})
    if declared and declared >= set(levels):
        return Numbering(stored)
    is_spread = all(high - low >= _MIN_LEVEL_GAP for low, high in pairwise([0, *levels]))
    if is_spread and (not declared or len(declared - {0}) == len(levels)):
        rank = {0: 0} | dict(zip(levels, sorted(declared - {0}) or _from_one(levels), strict=True))
        reading = listing((f"{level} as {rank[level]}" for level in levels), most=16)
        note = f"read the masks' grey level {reading}." if len(levels) > 1 else ""
        numbers = {value: rank[level] for value, level in stored.items()}
        return Numbering(numbers, note, _scaling_warning(files, levels))
    odd = sorted((one for one in stored if stored[one] > limits.STRUCTURES), key=stored.__getitem__)
    if declared:
        odd = [value for value, level in stored.items() if level not in declared]
        raise InputError(
            f"dataset.json has no label {odd[0].number}, which is in {_named(files, odd)}."
        )
    if odd:
        others = [value for value, level in stored.items() if level == levels[0]]
        raise InputError(
            f"the masks have the value {levels[0]} ({_named(files, others)}) and also "
            f"{odd[-1].number} ({_named(files, odd[-1:])}), which could be the same structure, "
            f"another one, or pixels with no label.\n{_REMEDY}"
        )
    return Numbering(stored)


def _scaling_warning(files: Files, levels: list[int]) -> str:
    """Warn if every mask reaches white, as it would had each been scaled by its own maximum."""
    levels_of: dict[str, set[int]] = {}
    for value, names in files.items():
        for name in names if value.number else ():
            levels_of.setdefault(name, set()).add(value.number or 0)
    partial = sorted(name for name, own in levels_of.items() if len(own) < len(levels))
    if not partial or not all(255 in own for own in levels_of.values()):
        return ""
    return (
        "every mask that is not empty reaches 255. If each was scaled by its own maximum, 255 is "
        f"another structure in {listing(partial, most=3)} than in the rest."
    )


def _by_colour(files: Files) -> Numbering:
    stored = {value: value.colour or _BLACK for value in files}
    colours = sorted(set(stored.values()) - {_BLACK}, key=_red_first)
    if _BLACK not in stored.values() or len(colours) > _MAX_COLOURS:
        rarest = sorted(files, key=lambda value: len(files[value]))[:1]
        raise InputError(
            f"the masks have {len(colours):,} colours, and need a black background with at most "
            f"{_MAX_COLOURS} others. See {_named(files, rarest)}.\n{_REMEDY}"
        )
    rank = {_BLACK: 0} | dict(zip(colours, _from_one(colours), strict=True))
    reading = listing((f"#{bytes(colour).hex()} as {rank[colour]}" for colour in colours), most=16)
    note = f"read the masks' colour {reading}." if len(colours) > 1 else ""
    return Numbering({value: rank[colour] for value, colour in stored.items()}, note)


def _red_first(colour: Colour) -> tuple[tuple[float, ...], int]:
    """Order colours from red to green to blue, and the shades of one from the darkest."""
    return tuple(-channel / max(colour) for channel in colour), max(colour)


def _from_one(items: list[int] | list[Colour]) -> range:
    return range(1, len(items) + 1)


def _named(files: Files, values: Iterable[MaskValue]) -> str:
    return listing(sorted({name for value in values for name in files[value]}), most=3)

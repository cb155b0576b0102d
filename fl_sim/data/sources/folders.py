"""Images in `[<domain>/]<class>/` folders, on disk or in a zip file, with any split folders."""

from collections import Counter
from pathlib import Path

from fl_sim.data.checks import layout
from fl_sim.data.checks.layout import Meaning, Place
from fl_sim.data.checks.names import means_images, split_meant
from fl_sim.data.checks.patients import in_file_names
from fl_sim.data.partitions.samples import TRAIN, UNDECIDED, split_code
from fl_sim.data.sources.columns import (
    fields_of,
    filled_in,
    folder_level,
    folders_at,
    is_of_the_file,
    values_of_files,
)
from fl_sim.data.sources.file_search import EXCLUDED, describe_skipped, idle_patterns, images_under
from fl_sim.data.sources.listing import Entries, ImageFile
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError

_LAYOUTS = (
    "Use <class>/ or <domain>/<class>/ folders, say what each level is, as in "
    "`--columns label=folder1,group=folder2`, or list the images in a manifest."
)


def folder_entries(root: Path, settings: Settings) -> Entries:
    images, skipped = images_under(root, settings.exclude)
    levels = _levels(root, settings)
    doubts = idle_patterns(settings.exclude, [n for n, why in skipped.items() if why == EXCLUDED])
    tables = layout.label_files(skipped) if "label" not in levels else []
    try:
        layout.refuse_nested_copy(root, images, settings)
        meanings = _meanings(root, images, levels, settings)
    except InputError as error:
        raise InputError("\n".join([str(error), *(one.message for one in tables)])) from error
    files = [file for file in images if _place(file) in meanings]
    skipped |= {f.name: "outside the class folders" for f in images if _place(f) not in meanings}
    names, own = [file.name for file in files], [meanings[_place(file)] for file in files]
    confirmed = {one.label for one in own} if "label" in levels else set()
    doubts += tables + layout.masks(names, confirmed, settings)
    if "label" not in levels:
        doubts += layout.about_classes(meanings, settings)
    values = {
        role: _values(named, role, names) for role, named in settings.columns.items() if named
    }
    labels = values.pop("label", None) or [one.label for one in own]
    if "group" not in settings.columns:
        doubts += in_file_names(names, len(set(labels)), settings)
    columns = {"domain": [one.domain for one in own]} if own[0].domain else {}
    splits = [one.split for one in own]
    if "split" in values:
        splits = [_split_named(name) for name in values.pop("split")]
    return Entries(files, labels, splits, columns | values, describe_skipped(skipped) + doubts)


def _values(named: str, role: str, paths: list[str]) -> list[str]:
    if fields := fields_of(named):
        return filled_in(named, [values_of_files(field, paths) for field in fields])
    return values_of_files(named, paths)


def _place(file: ImageFile) -> Place:
    return tuple(file.name.split("/")[:-1])


def _levels(root: Path, settings: Settings) -> dict[str, int]:
    if settings.image_root:
        raise InputError(
            f"`image-root` needs a table of labels as `data`, and {root} holds folders."
        )
    levels = {}
    for role, name in settings.columns.items():
        if (level := folder_level(name)) and role != "path":
            levels[role] = level
        elif role == "label" or (
            name and not all(is_of_the_file(one, role) for one in fields_of(name) or [name])
        ):
            raise InputError(
                f"`columns` has {role}={name}, but {root} is not a table. Name the levels of its "
                "folders, as in label=folder1,group=folder2, or give the table as `data`."
            )
    return levels


def _split_named(name: str) -> int:
    if (code := split_meant(name)) is None:
        raise InputError(f"`columns` takes '{name}' for a split, which is not train, val or test.")
    return code


def _meanings(
    root: Path, images: list[ImageFile], levels: dict[str, int], settings: Settings
) -> dict[Place, Meaning]:
    sizes = Counter(map(_place, images))
    places = sizes.keys() - {()}
    if level := levels.get("label"):
        folders_at(level, [file.name for file in images if _place(file)])
        meanings = {}
        for place in places:
            unnamed = [name for at, name in enumerate(place, 1) if at not in levels.values()]
            meanings[place] = Meaning(
                "", place[level - 1], _without_split((*unnamed, ""))[1], level
            )
    else:
        meanings = _interpret(root, places)
        layout.refuse_hidden_classes(root, sizes, meanings, settings)
        layout.refuse_wrong_classes(root, meanings, settings)
    if not meanings:
        raise InputError(f"{root} has no images in class folders. {_LAYOUTS}")
    return meanings


def _interpret(root: Path, places: set[Place]) -> dict[Place, Meaning]:
    # VLCS repeats train/ and crossval/ in a folder named full/.
    trains = {place[:-2] for place in places if len(place) > 1 and split_code(place[-2]) == TRAIN}
    places -= {place for place in places if place[-2:-1] == ("full",) and place[:-2] in trains}
    in_a_box = all(len(place) > 1 and means_images(place[-1]) for place in places)
    classed = {place: place[: len(place) - in_a_box] for place in sorted(places)}
    stripped = {place: _without_split(own) for place, own in classed.items()}
    rests = [rest for rest, _ in stripped.values()]
    wrappers = 0  # an archive usually unpacks into one folder that holds everything
    while (
        rests
        and len({rest[: wrappers + 1] for rest in rests}) == 1
        and max(map(len, rests)) > wrappers + 2
    ):
        wrappers += 1
    parents = {rest[:length] for rest in rests for length in range(len(rest))}
    depths = Counter(len(rest) - wrappers for rest in rests if rest not in parents)
    depth = depths.most_common(1)[0][0] if depths else 1
    meanings = {}
    for place, (rest, split) in stripped.items():
        if rest in parents and len(rest) - wrappers < depth:
            continue
        if len(rest) - wrappers != depth or depth > 2:
            raise InputError(
                f"cannot tell the class of the images in {root.joinpath(*place)}. If they are not "
                f"to be classified, leave them out with `exclude`.\n{_LAYOUTS}"
            )
        domain = rest[-2] if depth == 2 else ""
        meanings[place] = Meaning(domain, rest[-1], split, len(classed[place]))
    return meanings


def _without_split(place: Place) -> tuple[Place, int]:
    """The last folder is never a split: DomainNet has a class named train."""
    for position, name in enumerate(place[:-1]):
        if (code := split_code(name)) is not None:
            return place[:position] + place[position + 1 :], code
    return place, UNDECIDED

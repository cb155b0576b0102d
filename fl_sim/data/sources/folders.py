"""Images in `[<domain>/]<class>/` folders, on disk or in a zip file, with any split folders."""

from collections import Counter
from pathlib import Path

from fl_sim.data.checks import layout
from fl_sim.data.checks.layout import Folder, FolderInfo
from fl_sim.data.checks.names import means_images, split_meant
from fl_sim.data.checks.patients import diagnose_ids_in_file_names
from fl_sim.data.partitions.samples import TRAIN, UNDECIDED, split_code
from fl_sim.data.sources.bags import (
    as_series,
    diagnose_slices,
    only_one_kind,
    wants_series,
    with_bags,
)
from fl_sim.data.sources.columns import (
    fields_of,
    fill_template,
    folder_level,
    folders_at,
    is_file_field,
    values_of_files,
)
from fl_sim.data.sources.file_search import (
    EXCLUDED,
    describe_skipped,
    diagnose_unused_patterns,
    images_under,
)
from fl_sim.data.sources.listing import Entries, ImageFile
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError

_LAYOUTS = (
    "Use <class>/ or <domain>/<class>/ folders, say what each level is, as in "
    "`--columns label=folder1,group=folder2`, or list the images in a manifest."
)


def folder_entries(root: Path, settings: Settings) -> Entries:
    """List a folder's images, with what the names of the folders above each say of it."""
    images, skipped = images_under(root, settings.exclude)
    levels = _named_levels(root, settings)
    guesses_labels = "label" not in levels
    if guesses_labels and "bag" in levels:
        raise InputError(
            "`columns` says which folders are bags, so it must say which are classes too, as in "
            "`--columns label=folder1,bag=folder2`."
        )
    images = only_one_kind(images, skipped)
    if wants_series(images, settings):
        joined, of_series = as_series(images, keep_folder=_names_folders(settings))
        images = [file for file, _ in joined]
    else:
        of_series = diagnose_slices(images)
    excluded = [name for name, reason in skipped.items() if reason == EXCLUDED]
    warnings = diagnose_unused_patterns(settings.exclude, excluded)
    unread_tables = layout.diagnose_label_files(skipped) if guesses_labels else []
    try:
        layout.refuse_nested_copy(root, images, settings)
        folders = _read_folders(root, images, levels, settings)
    except InputError as error:
        hints = [warning.message for warning in unread_tables]
        raise InputError("\n".join([str(error), *hints])) from error

    files = []
    for file in images:
        if _folder_of(file) in folders:
            files.append(file)
        else:
            skipped[file.name] = "outside the class folders"
    paths = [file.name for file in files]
    infos = [folders[_folder_of(file)] for file in files]
    confirmed = set() if guesses_labels else {info.label for info in infos}
    warnings += unread_tables + layout.diagnose_masks(paths, confirmed, settings)
    if guesses_labels:
        warnings += layout.diagnose_class_folders(folders, settings)

    given = columns_of_files(root, paths, settings)
    labels = given.pop("label", None) or [info.label for info in infos]
    if not settings.columns.keys() & {"group", "bag"}:
        warnings += diagnose_ids_in_file_names(paths, len(set(labels)), settings)
    splits = [info.split for info in infos]
    if "split" in given:
        splits = [split_named(name) for name in given.pop("split")]
    columns = {"domain": [info.domain for info in infos]} if infos[0].domain else {}
    diagnostics = describe_skipped(skipped) + of_series + warnings
    return with_bags(Entries(files, labels, splits, columns | given, diagnostics), settings)


def _names_folders(settings: Settings) -> bool:
    """Say whether `columns` counts the folders of each path."""
    names = [name for named in settings.columns.values() for name in fields_of(named) or [named]]
    return any(map(folder_level, names))


def columns_of_files(root: Path, paths: list[str], settings: Settings) -> dict[str, list[str]]:
    """Give each path its value for each role in `columns`."""
    _named_levels(root, settings)
    return {role: _values(named, paths) for role, named in settings.columns.items() if named}


def _values(named: str, paths: list[str]) -> list[str]:
    """Give each path its value of a name or a template in `columns`."""
    fields = fields_of(named)
    if fields:
        return fill_template(named, [values_of_files(field, paths) for field in fields])
    return values_of_files(named, paths)


def _folder_of(file: ImageFile) -> Folder:
    return tuple(file.name.split("/")[:-1])


def _named_levels(root: Path, settings: Settings) -> dict[str, int]:
    """Check `columns`, and return the folder level of each role that it gives one."""
    if settings.image_root:
        raise InputError(
            f"`image-root` needs a table of labels as `data`, and {root} holds folders."
        )
    levels = {}
    for role, name in settings.columns.items():
        level = folder_level(name)
        is_from_file = all(is_file_field(field, role) for field in fields_of(name) or [name])
        if level and role != "path":
            levels[role] = level
        elif role == "label" or (name and not is_from_file):
            raise InputError(
                f"`columns` has {role}={name}, but {root} is not a table. Name the levels of its "
                "folders, as in label=folder1,group=folder2, or give the table as `data`."
            )
    return levels


def split_named(name: str) -> int:
    code = split_meant(name)
    if code is None:
        raise InputError(f"`columns` takes '{name}' for a split, which is not train, val or test.")
    return code


def _read_folders(
    root: Path, images: list[ImageFile], levels: dict[str, int], settings: Settings
) -> dict[Folder, FolderInfo]:
    """Find the domain, the class and the split of each folder that holds labelled images."""
    sizes = Counter(map(_folder_of, images))
    folders = sizes.keys() - {()}
    level = levels.get("label")
    if level:
        folders_at(level, [file.name for file in images if _folder_of(file)])  # raises if too deep
        infos = {}
        for folder in folders:
            unnamed = [name for depth, name in enumerate(folder, 1) if depth not in levels.values()]
            _, split = _without_split((*unnamed, ""))
            infos[folder] = FolderInfo("", folder[level - 1], split, level)
    else:
        infos = _guess_layout(root, folders)
        layout.refuse_hidden_classes(root, sizes, infos, settings)
        layout.refuse_wrong_classes(root, infos, settings)
    if not infos:
        raise InputError(f"{root} has no images in class folders. {_LAYOUTS}")
    return infos


def _guess_layout(root: Path, folders: set[Folder]) -> dict[Folder, FolderInfo]:
    """Read the folders as `[<domain>/]<class>/`, once splits and wrappers are set aside."""
    folders = _without_full_copies(folders)
    # Some sets keep each class's files one level down, as in <class>/images/.
    is_nested = all(len(folder) > 1 and means_images(folder[-1]) for folder in folders)
    class_folders = {folder: folder[:-1] if is_nested else folder for folder in sorted(folders)}
    stripped = {folder: _without_split(path) for folder, path in class_folders.items()}
    paths = [path for path, _ in stripped.values()]
    wrappers = _count_wrappers(paths)
    parents = {path[:length] for path in paths for length in range(len(path))}
    depths = Counter(len(path) - wrappers for path in paths if path not in parents)
    depth = depths.most_common(1)[0][0] if depths else 1
    infos = {}
    for folder, (path, split) in stripped.items():
        if path in parents and len(path) - wrappers < depth:
            continue  # stray images above the class folders
        if len(path) - wrappers != depth or depth > 2:
            raise InputError(
                f"cannot tell the class of the images in {root.joinpath(*folder)}. If they are not "
                f"to be classified, leave them out with `exclude`.\n{_LAYOUTS}"
            )
        domain = path[-2] if depth == 2 else ""
        infos[folder] = FolderInfo(domain, path[-1], split, len(class_folders[folder]))
    return infos


def _without_full_copies(folders: set[Folder]) -> set[Folder]:
    """Drop a full/ that is beside a train/, since VLCS repeats train/ and crossval/ in it."""
    nested = [folder for folder in folders if len(folder) > 1]
    with_train = {folder[:-2] for folder in nested if split_code(folder[-2]) == TRAIN}
    copies = {folder for folder in nested if folder[-2] == "full" and folder[:-2] in with_train}
    return folders - copies


def _count_wrappers(paths: list[Folder]) -> int:
    """Count the top folders that hold everything, as when an archive unpacks into one."""
    deepest = max(map(len, paths), default=0)
    count = 0
    while deepest > count + 2 and len({path[: count + 1] for path in paths}) == 1:
        count += 1
    return count


def _without_split(folder: Folder) -> tuple[Folder, int]:
    """Take the split out of a path. The last name is never one: DomainNet has a class "train"."""
    for position, name in enumerate(folder[:-1]):
        code = split_code(name)
        if code is not None:
            return folder[:position] + folder[position + 1 :], code
    return folder, UNDECIDED

"""Images and their masks in folders, on disk or in a zip file."""

from collections.abc import Iterator
from pathlib import Path

from fl_sim.data.checks.names import like_patients
from fl_sim.data.checks.patients import diagnose_ids_in_file_names
from fl_sim.data.sources import nnunet
from fl_sim.data.sources.bags import as_series, only_one_kind, with_bags
from fl_sim.data.sources.columns import as_columns, flag_for
from fl_sim.data.sources.examples import is_volume
from fl_sim.data.sources.file_search import (
    EXCLUDED,
    MASK_SUFFIXES,
    describe_skipped,
    diagnose_unused_patterns,
    images_under,
)
from fl_sim.data.sources.folders import columns_of_files, split_named
from fl_sim.data.sources.listing import Entries, ImageFile
from fl_sim.data.sources.mask_pairs import Pairs, pair, separate, split_of, with_structures
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import UNUSED_PATIENTS, Diagnostic
from fl_sim.utils.errors import InputError, listing

_LAYOUTS = (
    "Use images/ and masks/ folders with the same file names, a suffix such as _mask, nnU-Net's "
    "layout, or a manifest with the columns path and mask."
)


def mask_entries(root: Path, settings: Settings) -> Entries:
    """List a folder's images, each with its masks."""
    files, skipped = images_under(root, settings.exclude, (*MASK_SUFFIXES, nnunet.DESCRIPTION))
    descriptions = [file for file in files if file.name.lower().endswith(nnunet.DESCRIPTION)]
    files = only_one_kind([file for file in files if file not in descriptions], skipped)
    images, masks = separate(files)
    of_series: list[Diagnostic] = []
    if any(map(is_volume, masks)):
        joined, of_series = as_series(images, keep_folder=False)
        images = [file for file, _ in joined]
    cases = nnunet.with_channels(images)
    images = [image for image, _ in cases]
    pairs = pair(images, masks, {image.name: stem for image, stem in cases})
    if not pairs.masks:
        notes = "".join(f" It {note.message}" for note in describe_skipped(skipped))
        raise InputError(f"no image in {root} has a mask.{notes} {_LAYOUTS}")
    excluded = [name for name, reason in skipped.items() if reason == EXCLUDED]
    diagnostics = describe_skipped(skipped) + diagnose_unused_patterns(settings.exclude, excluded)
    diagnostics += of_series
    diagnostics += _diagnose_unpaired(root, images, pairs, settings)

    paired = [file for file in images if file.name in pairs.masks]
    paths = [file.name for file in paired]
    given = columns_of_files(root, paths, settings)
    splits = [split_of(file) for file in paired]
    if "split" in given:
        splits = [split_named(name) for name in given.pop("split")]
    sites = ["/".join(pairs.site_folders[path]) for path in paths]
    columns = {"domain": sites} if all(sites) and not like_patients(set(sites)) else {}
    if not settings.columns.keys() & {"group", "bag"}:
        diagnostics += _diagnose_patients(paths, settings)
    description = _one_description(descriptions)
    entries = Entries(
        files=paired,
        labels=[""] * len(paired),
        splits=splits,
        columns=columns | given,
        diagnostics=diagnostics,
        left_out=len(images) - len(paired),
        masks=with_structures([tuple(pairs.masks[path]) for path in paths]),
        structures=description.labels,
        channel_names=description.modalities,
    )
    return with_bags(entries, settings)


def _one_description(files: list[ImageFile]) -> nnunet.Description:
    descriptions = [nnunet.read_description(file) for file in files]
    if any(one != descriptions[0] for one in descriptions):
        raise InputError(
            f"{listing(file.name for file in files)} name different labels or channels."
        )
    return descriptions[0] if descriptions else nnunet.Description()


def _diagnose_unpaired(
    root: Path, images: list[ImageFile], pairs: Pairs, settings: Settings
) -> Iterator[Diagnostic]:
    lacking = [file.name for file in images if file.name not in pairs.masks]
    # A challenge's test images come without labels.
    unlabelled = {name for name in lacking if "imagests/" in name.lower()}
    if unlabelled:
        text = f"skipped {len(unlabelled):,} images in imagesTs, which have no masks."
        yield Diagnostic.note("unlabelled", text)
    lacking = [name for name in lacking if name not in unlabelled]
    share = f"{len(lacking):,} of the {len(images):,} images"
    if lacking and not settings.skip_unreadable:
        raise InputError(
            f"{share} in {root} have no mask. If there is nothing to outline, add an empty mask. "
            "To leave them out, set `skip-unreadable`:\n" + "\n".join(lacking)
        )
    if lacking:
        yield Diagnostic.warning("no-mask", f"skipped {share}, with no mask: {listing(lacking)}.")
    if pairs.orphans:
        text = f"skipped {len(pairs.orphans):,} masks with no image: {listing(pairs.orphans)}."
        yield Diagnostic.warning("no-image", text)


def _diagnose_patients(paths: list[str], settings: Settings) -> list[Diagnostic]:
    """Warn if a level of folders, or a part of the names, looks like a patient's id."""
    folders = [path.split("/")[:-1] for path in paths]
    for level, names in enumerate(zip(*folders, strict=False), 1):
        if 1 < len(set(names)) < len(names) and like_patients(set(names)):
            roles = settings.columns | {"group": f"folder{level}"}
            text = (
                f"the folders {listing(sorted(set(names)), most=3)} look like patients, who can "
                "be in both train and test, which inflates the scores. To keep each in one "
                f"split, give {flag_for(roles)}."
            )
            return [Diagnostic.warning(UNUSED_PATIENTS, text, columns=as_columns(roles))]
    return diagnose_ids_in_file_names(paths, 1, settings)

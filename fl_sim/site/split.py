"""The split, and the class names, that a site with a privacy limit owns and keeps."""

import json
from typing import NamedTuple

from fl_sim.data.cache import ImageCache
from fl_sim.data.checks.layout import CLASSES_LIKE_PATIENTS
from fl_sim.data.checks.names import is_part_of_a_patient, named_as_patients
from fl_sim.data.inventory import Inventory, take_inventory
from fl_sim.data.partitions.samples import UNDECIDED
from fl_sim.data.selections import label_codes
from fl_sim.data.sources.columns import NO_ID
from fl_sim.io.files import read_record, write_json, write_text
from fl_sim.protocol.privacy import Unit
from fl_sim.protocol.record import Record
from fl_sim.settings.fields import Settings, validate
from fl_sim.site.policy import Policy
from fl_sim.site.state import SiteState
from fl_sim.tasks.registry import task_for
from fl_sim.training.inputs import open_for_model
from fl_sim.utils.errors import InputError, listing

SPLIT_FORMAT = 1
_TEST_FRACTION, _VAL_FRACTION = 0.25, 0.15


class SiteSplit(Record):
    """The contents of a site's split.json. Everything but the id is public."""

    format: int = SPLIT_FORMAT
    id: str
    """A keyed hash of everything that decides which split a unit is in."""
    classes: tuple[str, ...]
    unit: Unit
    test_fraction: float
    val_fraction: float


class Listed(NamedTuple):
    """A site's split, and the list of its images that was made under that split."""

    split: SiteSplit
    inventory: Inventory
    warnings: list[str]
    """Warnings for the site's administrator, which are never sent."""


def stored_split(state: SiteState) -> SiteSplit | None:
    file = state.split_file
    return read_record(file, SiteSplit, SPLIT_FORMAT) if file.exists() else None


def open_own_images(settings: Settings, policy: Policy) -> ImageCache:
    """Read a site's data as it does on starting, and refuse what its policy cannot work with."""
    update: dict[str, object] = {"dicom_decoding": "standard"}
    if policy.epsilon:  # one patient's damaged file must not keep the site away
        update["skip_unreadable"] = True
    images, _ = open_for_model(settings.model_copy(update=update))
    if policy.classes is None:
        refuse_patients_as_classes(images, settings)
    elif (label_codes(policy.classes, tuple(images.classes)) < 0).all():
        raise InputError(
            f"no image has one of the policy's `classes` ({listing(policy.classes)}). "
            f"The data has: {listing(images.classes)}."
        )
    if policy.unit == "patient" and "group" not in images.columns:
        raise InputError(
            'the policy has unit = "patient", and the data does not say whose each image is. '
            "Name the patients' column or folder level, as in `--columns group=patient_id`."
        )
    unknown = sum(group.startswith(NO_ID) for group in images.columns.get("group", ()))
    if policy.unit == "patient" and unknown:
        raise InputError(
            f'the policy has unit = "patient", and {unknown:,} images have no patient\'s id. Fill '
            "those in, or remove their rows."
        )
    return images


def refuse_patients_as_classes(images: ImageCache, settings: Settings) -> None:
    """Refuse class names that look like patients' ids, since class names go to the server."""
    for diagnostic in images.diagnostics:
        if diagnostic.code == CLASSES_LIKE_PATIENTS:
            raise InputError(f"{settings.data}: {diagnostic.message}")
    patients = named_as_patients(images.classes)
    if patients and "label" not in settings.columns:
        raise InputError(
            f"{settings.data}: the classes {listing(patients, most=3)} look like patients, and "
            "their names would go to the server. Say where the labels are with `columns`."
        )


def listed_images(state: SiteState) -> Listed:
    """Read the inventory that was taken when the site started, or take it now."""
    split = stored_split(state)
    if split and state.inventory_file.exists():
        return Listed(split, Inventory.model_validate_json(state.inventory_file.read_bytes()), [])
    info, policy = state.read_info(), state.read_policy()
    settings = validate(info["settings"])
    keys = state.keyring(info["name"])
    images = open_own_images(settings, policy)
    classes = policy.classes or (split.classes if split else tuple(images.classes))
    fractions = _split_fractions(state, policy, split)
    inventory = take_inventory(
        images, settings, task_for(settings), classes, keys.split_seed(), fractions
    )
    if not inventory.entries:
        raise InputError(
            f"no image has one of this site's classes ({listing(classes)}). To change them, give "
            "the policy `classes`."
        )
    split = SiteSplit(
        id=keys.keyed_hash(json.dumps([keys.split_seed(), inventory.unit, fractions])),
        classes=classes,
        unit=inventory.unit,
        test_fraction=fractions[0],
        val_fraction=fractions[1],
    )
    write_json(state.split_file, split.model_dump(mode="json"))
    write_text(state.inventory_file, inventory.model_dump_json())
    return Listed(split, inventory, _warnings(images, settings, classes))


def sizes_source(state: SiteState, listed: Listed) -> str:
    """Hash the exact sizes, so that the ledger can tell when those that it released are stale."""
    return state.keyring("").keyed_hash(json.dumps([listed.split.id, listed.inventory.sizes()]))


def _split_fractions(
    state: SiteState, policy: Policy, stored: SiteSplit | None
) -> tuple[float, float]:
    """Return the test and validation fractions: the policy's, the stored ones or the defaults."""
    kept = (stored.test_fraction, stored.val_fraction) if stored else None
    test, val = kept or (_TEST_FRACTION, _VAL_FRACTION)
    test = test if policy.test_fraction is None else policy.test_fraction
    val = val if policy.val_fraction is None else policy.val_fraction
    if test + val >= 1:
        raise InputError(
            f"the policy's test-fraction ({test:g}) and val-fraction ({val:g}) leave no images for "
            "training. Their sum must be below 1."
        )
    if kept and (test, val) != kept and state.read_ledger().sizes:
        raise InputError(
            f"this site has spent privacy with test-fraction = {kept[0]:g} and val-fraction = "
            f"{kept[1]:g}. Other shares would move patients between splits, so keep those."
        )
    return test, val


def _warnings(images: ImageCache, settings: Settings, classes: tuple[str, ...]) -> list[str]:
    warnings = []
    codes = label_codes(classes, tuple(images.classes))
    unknown = [name for name, code in zip(images.classes, codes, strict=True) if code < 0]
    if unknown:
        warnings.append(
            f"the labels {listing(unknown)} are not among this site's classes, so they contribute "
            "nothing. To make them public and use them, list all the classes in the policy."
        )
    column = settings.columns.get("group", "")
    if "group" not in images.columns:
        warnings.append(
            "the data has no `group`, so epsilon protects each image, not each patient."
        )
    elif is_part_of_a_patient(column):
        warnings.append(
            f"epsilon protects each value of '{column}'. If one patient can have several, that "
            "patient is protected less, so make the patient's id the `group`."
        )
    if (images.samples(keep_official_splits=True).splits != UNDECIDED).any():
        warnings.append(
            "under a policy's epsilon the site draws its own split, so the data's own train, "
            "val and test splits are not used. To keep images out of every run, give `exclude`."
        )
    return warnings

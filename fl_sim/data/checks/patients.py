"""Checks that the data's `group` identifies patients, and that data with patients has one."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fl_sim.data.checks.names import is_patient
from fl_sim.data.partitions.samples import SPLIT_NAMES, UNDECIDED, Samples
from fl_sim.data.sources.columns import NO_ID, as_columns, fields_of, flag_for, name_parts
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import UNUSED_PATIENTS, Diagnostic
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key, path_parts

_MIN_IDS = 5
_MIN_IMAGES_PER_ID = 1.2
_MAX_SHARED = 0.1  # of the patients. Fewer may well have visited two sites.


def diagnose_ids_in_file_names(
    paths: Sequence[str], classes: int, settings: Settings
) -> list[Diagnostic]:
    """Warn if most file names hold an id that repeats, and so may be a patient's.

    An id is a name's first part with a digit, if more parts follow or it is named as a patient.
    """
    ids = list(filter(None, (_find_id(name_parts(path)) for path in paths)))
    if 2 * len(ids) <= len(paths):
        return []
    number = Counter(position for position, _ in ids).most_common(1)[0][0]
    counts = Counter(name for position, name in ids if position == number)
    are_named_as_patients = 2 * sum(map(is_patient, counts)) > len(counts)
    if are_named_as_patients:
        repeats = 1 < len(counts) < counts.total()
    else:  # a class's number in each name would repeat too, but has few values
        is_varied = len(counts) >= max(_MIN_IDS, 3 * classes)
        repeats = is_varied and counts.total() >= _MIN_IMAGES_PER_ID * len(counts)
    if not repeats or 2 * counts.total() <= len(paths):
        return []
    text = (
        "the files' names hold what looks like a patient's id, so a patient can be in both train "
        "and test, which inflates the scores. If it is not an id, add an empty group= to --columns."
    )
    if any(len(name_parts(path)) < number for path in paths):
        text += " If it is, give each image's `group` in a manifest."
        return [Diagnostic.warning(UNUSED_PATIENTS, text)]
    roles = settings.columns | {"group": f"name{number}"}
    text += f" To make that part of each name the `group`, give {flag_for(roles)}."
    return [Diagnostic.warning(UNUSED_PATIENTS, text, columns=as_columns(roles))]


def _find_id(parts: list[str]) -> tuple[int, str] | None:
    """Return an id's number among a name's parts, and the id with any word such as "patient"."""
    for number, part in enumerate(parts, 1):
        if not re.search("[0-9]", part):
            continue
        if is_patient(part):
            return number, part
        with_previous = "".join(parts[max(0, number - 2) : number])
        if is_patient(with_previous):
            return number, with_previous
        return (number, part) if number < len(parts) else None
    return None


def diagnose_patients(
    samples: Samples, paths: Sequence[str], settings: Settings
) -> list[Diagnostic]:
    """Report the images with no patient's id, and the ids that several sites use."""
    if samples.groups is None:
        return []
    unknown = int(np.char.startswith(samples.groups, NO_ID).sum())
    diagnostics = []
    if unknown:
        text = f"{unknown:,} images have no patient's id, so each counts as a patient of its own."
        diagnostics.append(Diagnostic.note("blank-patients", text))
    shared = len(_ids_at_several_sites(samples))
    patients = len(np.unique(samples.groups))
    if shared:
        roles = _roles_with_site_in_group(samples, paths, settings)
        text = (
            f"{shared:,} of the {patients:,} patients' ids occur at more than one site, and each "
            f"is taken for one patient. If each site numbers its own, give {flag_for(roles)}."
        )
        make = Diagnostic.warning if shared > _MAX_SHARED * patients else Diagnostic.note
        diagnostics.append(make("ids-at-several-sites", text, columns=as_columns(roles)))
    return diagnostics


def refuse_ids_in_two_splits(samples: Samples, paths: Sequence[str], settings: Settings) -> None:
    """Name the likelier cause if an id is in two splits only because two sites use it."""
    sites = _sites(samples)
    if samples.groups is None or sites is None:
        return
    has_split = samples.splits != UNDECIDED
    columns = [column[has_split].tolist() for column in (samples.groups, sites, samples.splits)]
    rows = sorted(set(zip(*columns, strict=True)))
    if len({(group, site) for group, site, _ in rows}) < len(rows):
        return  # an id is in two splits within one site too
    for (group, site, split), (other, other_site, other_split) in itertools.pairwise(rows):
        if group == other and split != other_split:
            roles = _roles_with_site_in_group(samples, paths, settings)
            raise InputError(
                f"the group '{group}' is in {SPLIT_NAMES[split]} on the client {site}, and in "
                f"{SPLIT_NAMES[other_split]} on {other_site}. If each client numbers its own "
                f"patients, give {flag_for(roles)}. If it is one patient, put it in one split."
            )


def _sites(samples: Samples) -> np.ndarray | None:
    return samples.domains if samples.clients is None else samples.clients


def _ids_at_several_sites(samples: Samples) -> list[str]:
    sites = _sites(samples)
    if samples.groups is None or sites is None:
        return []
    pairs = set(zip(samples.groups.tolist(), sites.tolist(), strict=True))
    return [group for group, count in Counter(group for group, _ in pairs).items() if count > 1]


def _roles_with_site_in_group(
    samples: Samples, paths: Sequence[str], settings: Settings
) -> dict[str, str]:
    """Give the roles under which a group is a site's name and an id together."""
    role = "domain" if samples.clients is None else "client"
    site = settings.columns.get(role, role)
    is_folder_data = os.path.isdir(settings.data) or settings.data.lower().endswith(".zip")
    if is_folder_data and role not in settings.columns and samples.domains is not None:
        folders = [name_key(part) for part in path_parts(paths[0])]
        site = f"folder{folders.index(name_key(samples.domains[0])) + 1}"
    group = settings.columns.get("group", "group")
    templates = [name if fields_of(name) else "{" + name + "}" for name in (site, group)]
    return settings.columns | {"group": "-".join(templates)}

"""Signs that the patients are not what the data's `group` says, or that it should have one."""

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
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key, path_parts

_FEWEST_IDS = 5
_LEAST_IMAGES_PER_ID = 1.2
_MOST_SHARED = 0.1  # of the patients. Fewer may well have visited two sites.


def in_file_names(paths: Sequence[str], classes: int, settings: Settings) -> list[Diagnostic]:
    """Warn if most names have an id that repeats: their first part with a digit, if more follow."""
    ids = [found for path in paths if (found := _id_in(name_parts(path)))]
    if 2 * len(ids) <= len(paths):
        return []
    number = Counter(at for at, _ in ids).most_common(1)[0][0]
    counts = Counter(name for at, name in ids if at == number)
    says_so = 2 * sum(map(is_patient, counts)) > len(counts)
    if says_so:
        repeats = 1 < len(counts) < counts.total()
    else:  # a class's number in each name would repeat too, but has few values
        is_varied = len(counts) >= max(_FEWEST_IDS, 3 * classes)
        repeats = is_varied and counts.total() >= _LEAST_IMAGES_PER_ID * len(counts)
    if not repeats or 2 * counts.total() <= len(paths):
        return []
    text = (
        "the files' names hold what looks like a patient's id, so a patient can be in both train "
        "and test, which inflates the scores. If it is none, give group= with no column."
    )
    if any(len(name_parts(path)) < number for path in paths):
        text += " If it is, give each image's `group` in a manifest."
        return [Diagnostic.warning("unused-patients", text)]
    roles = settings.columns | {"group": f"name{number}"}
    text += f" To make that part of each name the `group`, give {flag_for(roles)}."
    return [Diagnostic.warning("unused-patients", text, columns=as_columns(roles))]


def _id_in(parts: list[str]) -> tuple[int, str] | None:
    """Return the id's number among the parts, and the id with any word that stands before it."""
    for number, part in enumerate(parts, 1):
        if re.search("[0-9]", part):
            named = "".join(parts[max(0, number - 2) : number])
            if is_patient(part) or is_patient(named):
                return number, part if is_patient(part) else named
            return (number, part) if number < len(parts) else None
    return None


def about_patients(samples: Samples, paths: Sequence[str], settings: Settings) -> list[Diagnostic]:
    if samples.groups is None:
        return []
    unknown = int(np.char.startswith(samples.groups, NO_ID).sum())
    found = []
    if unknown:
        text = f"{unknown:,} images have no patient's id, so each counts as a patient of its own."
        found.append(Diagnostic.note("blank-patients", text))
    shared, patients = len(_at_several_sites(samples)), len(np.unique(samples.groups))
    if shared:
        roles = _by_site(samples, paths, settings)
        text = (
            f"{shared:,} of the {patients:,} patients' ids stand at more than one site, and each "
            f"is taken for one patient. If each site numbers its own, give {flag_for(roles)}."
        )
        make = Diagnostic.warning if shared > _MOST_SHARED * patients else Diagnostic.note
        found.append(make("ids-at-several-sites", text, columns=as_columns(roles)))
    return found


def refuse_ids_in_two_splits(samples: Samples, paths: Sequence[str], settings: Settings) -> None:
    """Name the likelier cause if an id is in two splits only because two sites use it."""
    sites = _sites(samples)
    if samples.groups is None or sites is None:
        return
    marked = samples.splits != UNDECIDED
    rows = zip(
        *(one[marked].tolist() for one in (samples.groups, sites, samples.splits)), strict=True
    )
    places = sorted(set(rows))
    if len({(group, site) for group, site, _ in places}) < len(places):
        return  # an id is in two splits within one site too
    for (group, site, split), (other, other_site, other_split) in itertools.pairwise(places):
        if group == other and split != other_split:
            raise InputError(
                f"the group '{group}' is in {SPLIT_NAMES[split]} on the client {site}, and in "
                f"{SPLIT_NAMES[other_split]} on {other_site}. If each client numbers its own "
                f"patients, give {flag_for(_by_site(samples, paths, settings))}. If it is one "
                "patient, put it in one split."
            )


def _sites(samples: Samples) -> np.ndarray | None:
    return samples.domains if samples.clients is None else samples.clients


def _at_several_sites(samples: Samples) -> list[str]:
    sites = _sites(samples)
    if samples.groups is None or sites is None:
        return []
    pairs = set(zip(samples.groups.tolist(), sites.tolist(), strict=True))
    return [group for group, count in Counter(group for group, _ in pairs).items() if count > 1]


def _by_site(samples: Samples, paths: Sequence[str], settings: Settings) -> dict[str, str]:
    """Give the roles under which a group is a site's name and an id together."""
    role = "domain" if samples.clients is None else "client"
    site = settings.columns.get(role, role)
    is_of_folders = os.path.isdir(settings.data) or settings.data.lower().endswith(".zip")
    if is_of_folders and role not in settings.columns and samples.domains is not None:
        folders = [name_key(one) for one in path_parts(paths[0])]
        site = f"folder{folders.index(name_key(samples.domains[0])) + 1}"
    parts = [
        one if fields_of(one) else f"{{{one}}}"
        for one in (site, settings.columns.get("group", "group"))
    ]
    return settings.columns | {"group": "-".join(parts)}

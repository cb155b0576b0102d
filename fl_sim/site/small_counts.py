"""Withholding the counts that are below a policy's `min-count`, and those that would show one."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from fl_sim.data.cohort import CohortCounter
from fl_sim.data.selections import Selection
from fl_sim.protocol.queries import Cohort
from fl_sim.site.policy import Policy

Key = TypeVar("Key")


def disclosable(parts: Mapping[Key, np.ndarray], is_safe: Callable[[np.ndarray], bool]) -> set[Key]:
    """Choose the parts of a whole, each given by its members, that may be described.

    The parts that are withheld must be safe together too, since the whole less the others is them.
    """
    kept = {key for key, members in parts.items() if not len(members) or is_safe(members)}
    for key in sorted((key for key in parts if key in kept), key=lambda key: len(parts[key])):
        withheld = [members for other, members in parts.items() if other not in kept]
        if not withheld or is_safe(np.concatenate(withheld)):
            break
        if len(parts[key]):
            kept.remove(key)
    return kept


def without_small_counts(cohort: Cohort, counter: CohortCounter, policy: Policy) -> Cohort:
    """Withhold each count of a cohort that too few patients are in."""
    if policy.min_count == 1:
        return cohort
    images = counter.images

    def is_safe(members: np.ndarray) -> bool:
        """Check those images' patients, and the others', whose number the total would give."""
        sides = members, np.setdiff1d(images.indices, members)
        patients = [len(np.unique(Selection(images.cache, side).patients())) for side in sides]
        return policy.allows_counts(patients)

    classes = disclosable(dict(zip(counter.classes, counter.class_members, strict=True)), is_safe)
    update: dict[str, object] = {
        "classes": {name: n if name in classes else None for name, n in cohort.classes.items()}
    }
    if cohort.intensities:
        sizes = disclosable(dict(enumerate(counter.size_members)), is_safe)
        update["sizes"] = tuple(n if at in sizes else None for at, n in enumerate(cohort.sizes))
        update["grey"] = cohort.grey if is_safe(counter.grey_members) else None
    return cohort.model_copy(update=update)

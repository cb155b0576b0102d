"""Checks of whether the sites' images are alike, from each site's cohort statistics."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from fl_sim.data.cohort import INTENSITY_BINS, SIZE_EDGES
from fl_sim.protocol.queries import Cohort
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing

_SHARE_GAP = 0.25
_MEAN_LEVEL_GAP = 32
_HISTOGRAM_GAP = 0.5  # the share of pixels that would have to change their bin
_SIZE_RATIO = 3
_SIGMAS = 3  # beyond chance and noise
_MAX_SITES_PAIRED = 200
_LEVELS = (np.arange(INTENSITY_BINS) + 0.5) * 256 / INTENSITY_BINS

Cohorts = Mapping[str, Cohort]


def diagnose_cohorts(cohorts: Cohorts) -> list[Diagnostic]:
    """Warn of the greatest difference of each kind between two sites, if it is large."""
    if len(cohorts) < 2:
        return []
    checks = {
        "class-mix": _class_mix,
        "brightness": _brightness,
        "image-sizes": _sizes,
        "grey-and-colour": _colour,
        "unnamed-patients": _patients,
    }
    return [
        Diagnostic.warning(code, text) for code, check in checks.items() for text in check(cohorts)
    ]


def counted(cohort: Cohort) -> int:
    """Return the number that a site's other counts are out of: its images, or its noised units."""
    return max(1, cohort.images or cohort.patients or 0)


def mean_level(cohort: Cohort) -> float:
    return float(_LEVELS @ cohort.intensities)


def _margin(cohort: Cohort) -> float:
    """Bound how far sampling and noise move a share of this site's images."""
    patients = max(1, cohort.patients or counted(cohort))
    return math.hypot(0.5 / math.sqrt(patients), cohort.noise / counted(cohort))


def _class_mix(cohorts: Cohorts) -> Iterator[str]:
    gaps = []
    for name in dict.fromkeys(name for cohort in cohorts.values() for name in cohort.classes):
        counts = {site: cohort.classes.get(name, 0) for site, cohort in cohorts.items()}
        shares = {
            site: min(1, count / counted(cohorts[site]))
            for site, count in counts.items()
            if count is not None
        }
        if not shares:
            continue
        low, high = _extremes(shares)
        gap = shares[high] - shares[low]
        chance = _SIGMAS * math.hypot(_margin(cohorts[low]), _margin(cohorts[high]))
        if gap > max(_SHARE_GAP, chance):
            text = f"'{name}' is {shares[high]:.0%} at {high} and {shares[low]:.0%} at {low}"
            gaps.append((round(gap, 9), text))
    if gaps:
        yield (
            f"the sites differ in their classes: {max(gaps)[1]}. Check that they label alike and "
            "see like patients. A model may learn to tell the site, and not the class."
        )


def _brightness(cohorts: Cohorts) -> Iterator[str]:
    # Noise in each of the bins could pass for a difference in a small site's histogram.
    clear = {
        site: cohort
        for site, cohort in cohorts.items()
        if cohort.intensities and cohort.noise * INTENSITY_BINS < counted(cohort)
    }
    if len(clear) < 2:
        return
    remedy = "Check that they export their images alike, and any `window` or `bit-depth`."
    means = {site: mean_level(cohort) for site, cohort in clear.items()}
    dark, bright = _extremes(means)
    if means[bright] - means[dark] > _MEAN_LEVEL_GAP:
        yield (
            f"the images of {dark} are much darker than those of {bright}: their mean grey levels "
            f"are about {means[dark]:.0f} and {means[bright]:.0f} of 255. {remedy}"
        )
        return
    distances = {
        (one, other): np.abs(np.subtract(clear[one].intensities, clear[other].intensities)).sum()
        / 2
        for one, other in combinations(list(clear)[:_MAX_SITES_PAIRED], 2)
    }
    pair = max(distances, key=distances.__getitem__)
    if distances[pair] > _HISTOGRAM_GAP:
        yield f"the images of {' and '.join(pair)} differ much in contrast. {remedy}"


def typical_side(cohort: Cohort) -> int | None:
    """Return the median longer side, or without that the lower edge of the fullest bin."""
    if cohort.median_size:
        return max(cohort.median_size)
    counts = [count or 0 for count in cohort.sizes]
    if max(counts, default=0) <= _SIGMAS * cohort.noise:
        return None
    return (SIZE_EDGES[0] // 2, *SIZE_EDGES)[counts.index(max(counts))]


def _sizes(cohorts: Cohorts) -> Iterator[str]:
    known = {site: typical_side(cohort) for site, cohort in cohorts.items()}
    sides = {site: side for site, side in known.items() if side}
    if not sides:
        return
    small, large = _extremes(sides)
    if sides[large] >= _SIZE_RATIO * sides[small]:
        yield (
            f"the images of {small} are much smaller than those of {large}: about "
            f"{sides[small]:,} pixels across, against {sides[large]:,}. They may lack detail."
        )


def _colour(cohorts: Cohorts) -> Iterator[str]:
    grey: list[str] = []
    colour: list[str] = []
    for site, cohort in cohorts.items():
        if cohort.grey is None:
            continue
        excess = cohort.grey - counted(cohort) / 2
        if abs(excess) > _SIGMAS * cohort.noise:
            (grey if excess > 0 else colour).append(site)
    if grey and colour:
        yield f"most images are grey at {listing(grey)}, and in colour at {listing(colour)}."


def _patients(cohorts: Cohorts) -> Iterator[str]:
    unnamed = [site for site, cohort in cohorts.items() if cohort.patients is None]
    if 0 < len(unnamed) < len(cohorts):
        yield (
            f"the data of {listing(unnamed)} names no patients, unlike the other sites'. If one "
            "patient has several images there, they can be in both train and test."
        )


def _extremes(values: Mapping[str, float]) -> tuple[str, str]:
    return min(values, key=values.__getitem__), max(values, key=values.__getitem__)

"""Seeded trials of `compare`'s intervals, recommendation and choice, where the truth is known.

Features are Gaussian, so a linear head's AUC on fresh patients has a formula.

    python experiments/trials/comparison_trials.py --trials 1000
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.differences import standard_error
from fl_sim.metrics.state import Predictions
from fl_sim.studies.compare.across_simulated import SiteFeatures, solve_head
from fl_sim.studies.compare.folds import gap_over_folds
from fl_sim.studies.compare.recommendation import decide
from fl_sim.studies.compare.selection import choose
from fl_sim.tasks.single_label import SingleLabel

SOLVER = ClosedFormHead(temperature=1.0, prior="none")
TEST_FRACTION, VAL_FRACTION, PREVALENCE = 0.25, 0.15, 0.4


@dataclass(frozen=True)
class World:
    """Four sites, at each of which disease shifts the features in a direction of its own."""

    patients: int
    width: int
    angle: float
    """The degrees between a site's direction and the sites' common one."""
    separation: float = 1.5
    sites: int = 4

    def shift(self, site: int) -> np.ndarray:
        shift = np.zeros(self.width)
        shift[0] = np.cos(np.radians(self.angle))
        shift[1 + site] = np.sin(np.radians(self.angle))
        return self.separation * shift

    def true_auc(self, head: np.ndarray, site: int) -> float:
        weights = head[1, :-1] - head[0, :-1]
        return 100 * float(ndtr(weights @ self.shift(site) / np.sqrt(2 * weights @ weights)))


WORLDS = {
    "no gain, 300 patients": World(300, 30, 43.3),
    "no gain, 1,000 patients": World(1000, 30, 29.4),
    "five points, 1,000 patients": World(1000, 68, 0.0),
    "a large gain, 300 patients": World(300, 100, 0.0),
}


def predictions(logits: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Predictions:
    return Predictions(SingleLabel(), logits, labels, patients, patients)


def gain_in_one_trial(world: World, folds: int, seed: int) -> tuple[Estimate | None, float]:
    """Return the estimate of federated minus alone, and those models' gain on fresh patients."""
    rng, size = np.random.default_rng(seed), world.patients // world.sites
    labels = (rng.random((world.sites, size)) < PREVALENCE).astype(int)
    features = rng.normal(size=(world.sites, size, world.width))
    for site in range(world.sites):
        features[site] += labels[site, :, None] * world.shift(site)
    federated, alone, gains = [], [], []
    for fold in range(folds):
        is_test = np.arange(size) % (folds if folds > 1 else round(1 / TEST_FRACTION)) == fold
        rest = rng.permutation(np.flatnonzero(~is_test))
        val, train = np.split(rest, [round(VAL_FRACTION * size)])
        sites = [
            SiteFeatures({"train": x[train], "val": x[val]}, {"train": y[train], "val": y[val]})
            for x, y in zip(features, labels, strict=True)
        ]
        shared = solve_head(SOLVER, sites, 2)
        for site, own_features in enumerate(sites):
            own = solve_head(SOLVER, [own_features], 2)
            patients = site * size + np.flatnonzero(is_test)
            for results, head in ((federated, shared), (alone, own)):
                logits = features[site, is_test] @ head[:, :-1].T + head[:, -1]
                results.append(predictions(logits, labels[site, is_test], patients))
            gains.append(world.true_auc(shared, site) - world.true_auc(own, site))
    return gap_over_folds(AUC, federated, alone, folds), float(np.mean(gains))


def gain_trials(world: World, folds: int, trials: int) -> dict[str, float]:
    """Return the mean true gain, the intervals' mean width, and two shares in percent."""
    results = [gain_in_one_trial(world, folds, seed) for seed in range(trials)]
    estimated = [(gain, truth) for gain, truth in results if gain]
    return {
        "gain": float(np.mean([truth for _, truth in results])),
        "width": float(np.mean([gain.high - gain.low for gain, _ in estimated])),
        "covered": 100 * float(np.mean([one.low <= truth <= one.high for one, truth in estimated])),
        "federate": 100 * float(np.mean([decide(gain) == "federate" for gain, _ in results])),
    }


@dataclass(frozen=True, eq=False)
class Rater:
    """A candidate with a known AUC, and its results on the validation patients."""

    true_auc: float
    validation_states: Sequence[Predictions]

    @property
    def validation_score(self) -> float | None:
        return AUC.value(self.validation_states[0])


def choice_trials(separations: Sequence[float], trials: int) -> dict[str, float]:
    """Choose among candidates, simplest first, on 170 patients whose errors are half shared.

    Return how often each rule takes the simplest, the points of AUC that the one-standard-error
    rule loses to taking the best, and the mean standard error of a paired difference.
    """
    patients, rows = np.arange(170), []
    for seed in range(trials):
        rng = np.random.default_rng(seed)
        labels = (rng.random(len(patients)) < PREVALENCE).astype(int)
        common, raters = rng.normal(size=len(patients)), []
        for separation in separations:
            scores = separation * labels + (common + rng.normal(size=len(patients))) / np.sqrt(2)
            logits = np.column_stack([np.zeros_like(scores), scores])
            true_auc = 100 * float(ndtr(separation / np.sqrt(2)))
            raters.append(Rater(true_auc, [predictions(logits, labels, patients)]))
        careful, best = choose(raters, AUC), choose(raters, AUC, errors=0)
        error = standard_error(AUC, raters[0].validation_states, raters[-1].validation_states)
        lost = best.true_auc - careful.true_auc
        rows.append((100 * (careful is raters[0]), 100 * (best is raters[0]), lost, error))
    names = ("simplest", "simplest by best score", "lost", "standard error")
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))


FIELDS = {
    "five equal": [1.5] * 5,
    "each a little better": [1.3, 1.4, 1.5, 1.6, 1.7],
    "the last clearly better": [1.2, 1.2, 1.2, 1.2, 1.8],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials

    def show(name: str, figures: dict[str, float]) -> None:
        print(f"{name}:", ", ".join(f"{key} {value:.1f}" for key, value in figures.items()))

    for name, world in WORLDS.items():
        for folds in (1, 5):
            show(f"{name}, folds {folds}", gain_trials(world, folds, trials))
    for name, separations in FIELDS.items():
        show(name, choice_trials(separations, trials))


if __name__ == "__main__":
    main()

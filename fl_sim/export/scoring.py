"""Scoring an exported model on the run's images, so that its card describes that very model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.export.results import ModelResults
from fl_sim.export.standalone import ExportedModel
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.runs.results.evaluation import has_summed_tables
from fl_sim.training.inference import Predictor
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.scoring import predictions_of

_CHECKED_IMAGES = 16
_TOLERANCE = 1e-4


def verified_results(
    model: ExportedModel,
    runner: ModelRunner,
    stored: ModelResults,
    images: Mapping[str, Sequence[Selection]],
    with_validation: bool,
) -> ModelResults:
    """Check the run's stored results against the model, and replace those that differ."""
    if not has_summed_tables(runner.job):  # its card has no scores
        return stored
    test = _verify_split(model, runner, images["test"], stored.test)
    validation = stored.validation
    if with_validation:
        validation = _verify_split(model, runner, images["val"], validation)
    return replace(stored, test=test, validation=validation)


def _verify_split(
    model: ExportedModel,
    runner: ModelRunner,
    images: Sequence[Selection],
    stored: MetricState | None,
) -> MetricState | None:
    """Return the run's `stored` results if the model gives them too, and else score it anew.

    Without the decoded images, the stored results stand. They must be of this very model.
    """
    images = [part for part in images if len(part)]
    if not images or not all(part.cache.is_whole() for part in images):
        return stored
    joined = Selection(images[0].cache, np.concatenate([part.indices for part in images]))
    if isinstance(stored, Predictions) and np.array_equal(stored.indices, joined.indices):
        sample = np.unique(np.linspace(0, len(joined) - 1, _CHECKED_IMAGES).astype(int))
        logits = _predict(model, runner, Selection(joined.cache, joined.indices[sample])).logits
        if np.allclose(logits, stored.logits[sample], rtol=_TOLERANCE, atol=_TOLERANCE):
            return stored
    logging.getLogger("fl_sim").info("scoring this model on %d images, for its card", len(joined))
    return _predict(model, runner, joined)


def _predict(model: ExportedModel, runner: ModelRunner, images: Selection) -> Predictions:
    logits = Predictor(model.network, runner.job, runner.device)(images)
    return predictions_of(runner.job, images, logits)

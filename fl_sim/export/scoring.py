"""An exported model's own results on the run's images, from which its card is made."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from fl_sim.data.selections import ClientData, Selection
from fl_sim.export.standalone import ExportedModel
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.scoring import predictions_of

_CHECKED_IMAGES = 16
_TOLERANCE = 1e-4


def own_results(
    model: ExportedModel,
    runner: ModelRunner,
    images: Sequence[Selection],
    stored: MetricState | None,
) -> MetricState | None:
    """Return the run's `stored` results if the model gives them too, and else score it anew.

    Without the decoded images, the stored results stand. They must be of this very model.
    """
    images = [one for one in images if len(one)]
    if not images or not all(one.cache.is_whole() for one in images):
        return stored
    whole = Selection(images[0].cache, np.concatenate([one.indices for one in images]))
    if isinstance(stored, Predictions) and np.array_equal(stored.indices, whole.indices):
        sample = np.unique(np.linspace(0, len(whole) - 1, _CHECKED_IMAGES).astype(int))
        logits = _predict(model, runner, Selection(whole.cache, whole.indices[sample])).logits
        if np.allclose(logits, stored.logits[sample], rtol=_TOLERANCE, atol=_TOLERANCE):
            return stored
    logging.getLogger("fl_sim").info("scoring this model on %d images, for its card", len(whole))
    return _predict(model, runner, whole)


@torch.no_grad()
def _predict(model: ExportedModel, runner: ModelRunner, images: Selection) -> Predictions:
    data: ClientData = {"test": images}
    loader = runner.loader(data, "test")
    model.to(runner.device)
    try:
        logits = torch.cat([model(loader.images(positions)).cpu() for positions in loader.passes()])
    finally:
        model.cpu()
    return predictions_of(runner.job, images, logits.numpy())

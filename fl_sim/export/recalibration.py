"""Recalibrating an exported model on validation images, by a temperature and class offsets.

With two classes this is Platt's scaling. The change is folded into the classifier's weights, so
every reader of the export, ONNX Runtime included, gets the new probabilities.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fl_sim.export.results import ModelResults
from fl_sim.export.standalone import ExportedModel
from fl_sim.metrics.calibration import CALIBRATION_ERROR
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.models.export_format import Recalibration
from fl_sim.models.layers import classifiers
from fl_sim.settings.fields import validate
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError

_PRIOR_DEVIATION = 10  # it keeps the fit finite where the validation images are separable
_MIN_SCALE = 0.01  # of standardized logits, so that images keep their order


def recalibrate(model: ExportedModel, results: ModelResults) -> ModelResults:
    """Change the model in place, and return its results after the change."""
    validation, task = results.validation, task_for(validate(model.description.settings))
    if not task.gives_probabilities:
        raise InputError(f"a model for {task.name} has no probabilities to recalibrate.")
    if not isinstance(validation, Predictions):
        raise InputError(results.why_no_validation("recalibration is fitted"))
    if not validation.classes_with_auc():
        raise InputError(
            "recalibration needs validation images of two classes, and these have one."
        )
    scale, offsets = fit(validation)
    _fold_into_classifier(model, scale, offsets)

    def changed(state: MetricState | None) -> Predictions | None:
        if not isinstance(state, Predictions):
            return None
        return replace(state, logits=(scale * state.logits + offsets).astype(np.float32))

    test, errors = changed(results.test), None
    if test and results.test:
        errors = CALIBRATION_ERROR.value(results.test), CALIBRATION_ERROR.value(test)
    record = Recalibration(
        images=validation.images, scale=scale, offsets=offsets.tolist(), test_errors=errors
    )
    return replace(results, test=test, validation=changed(validation), recalibration=record)


def fit(validation: Predictions) -> tuple[float, np.ndarray]:
    """Find the scale and the offsets of the logits that minimize the task's loss."""
    logits = torch.from_numpy(validation.logits).double()
    targets = torch.from_numpy(validation.labels)
    if targets.is_floating_point():
        targets = targets.double()
    # A private model's logits can differ by very little, so the fit is on standardized ones.
    centres = logits.mean(dim=0)
    spread = (logits - centres).std().clamp(min=1e-12)
    standardized = (logits - centres) / spread
    log_scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
    offsets = torch.zeros_like(centres, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, offsets], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        scale = _MIN_SCALE + log_scale.exp()
        prior = (scale**2 + offsets.square().sum()) / (2 * _PRIOR_DEVIATION**2 * targets.numel())
        value = validation.task.loss(scale * standardized + offsets, targets, None) + prior
        value.backward()
        return value

    with torch.enable_grad():
        optimizer.step(loss)
    scale = (_MIN_SCALE + log_scale.detach().exp()) / spread
    return float(scale), (offsets.detach() - scale * centres).numpy()


@torch.no_grad()
def _fold_into_classifier(model: ExportedModel, scale: float, offsets: np.ndarray) -> None:
    side = model.description.preprocessing.side
    images = torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    shift = torch.from_numpy(offsets).float()
    scaled = scale * model.network(images)
    for head in classifiers(model.network):
        if isinstance(head, nn.Linear) and head.bias is not None:
            head.weight.mul_(scale)
            head.bias.mul_(scale).add_(shift)
    tolerance = 1e-3 * max(1, float(scaled.abs().max()))
    if not torch.allclose(model.network(images), scaled + shift, rtol=0, atol=tolerance):
        raise InputError(
            "recalibration needs a network whose logits come from a linear classifier with a bias."
        )

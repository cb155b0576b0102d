"""The loss for masks: cross-entropy plus soft Dice."""

import torch
from torch import Tensor

from fl_sim.models.segmentation import resized


def mask_loss(logits: Tensor, targets: Tensor, is_separable: bool) -> Tensor:
    """Compute a batch's mean loss, from logits of any resolution.

    Unless it must be separable by example, half of the Dice term is over the whole batch, so that
    empty images count in it.
    """
    logs = resized(logits, targets.shape[1:]).log_softmax(dim=1)
    # PyTorch's own cross-entropy of maps has no deterministic kernel on a GPU.
    labels = torch.arange(logs.shape[1], device=logs.device).view(1, -1, 1, 1)
    true = (targets[:, None] == labels).to(logs.dtype)
    entropy = -(logs * true).sum(dim=1).mean()
    predicted, true = logs[:, 1:].exp(), true[:, 1:]
    areas = [area.sum(dim=(2, 3)) for area in (predicted * true, predicted, true)]
    of_each = _soft_dice_loss(*areas)
    if is_separable:
        return entropy + of_each
    of_batch = _soft_dice_loss(*(area.sum(dim=0) for area in areas))
    return entropy + (of_each + of_batch) / 2


def _soft_dice_loss(overlap: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
    """Average one minus Dice. An absent structure adds 0, or predicting nothing would pay."""
    dice = 2 * overlap / (predicted + true).clamp(min=1)
    return ((1 - dice) * (true > 0)).mean()

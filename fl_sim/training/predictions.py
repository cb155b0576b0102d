"""Storing each image's logits after the final evaluation, on the machine that has the images."""

from pathlib import Path

import numpy as np

from fl_sim.data.selections import ClientData
from fl_sim.io.tensors import save_transient
from fl_sim.protocol.shared_folder import PREDICTION_PREFIXES, PREDICTIONS
from fl_sim.training.model_runner import ModelRunner


def save_predictions(
    folder: Path, runner: ModelRunner, data: ClientData, logits: dict[str, np.ndarray]
) -> None:
    tensors = {}
    for split, own in logits.items():
        prefix = PREDICTION_PREFIXES[split]
        tensors[f"{prefix}logits"] = own
        tensors[f"{prefix}labels"] = runner.loader(data, split).targets
        tensors[f"{prefix}indices"] = np.array(data[split].indices)
        tensors[f"{prefix}patients"] = data[split].independent_units()
    save_transient(folder / PREDICTIONS, tensors)

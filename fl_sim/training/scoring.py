"""The scores and sums that a client sends, and the predictions that it keeps."""

from pathlib import Path

import numpy as np

from fl_sim.data.selections import ClientData, Selection
from fl_sim.io.tensors import save_transient
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import RoundInfo
from fl_sim.protocol.shared_folder import PREDICTION_PREFIXES, PREDICTIONS
from fl_sim.protocol.sums import pack_counts
from fl_sim.tasks.registry import task_for

Logits = dict[str, np.ndarray]
"""A model's outputs for each example, by split."""


def predictions_of(job: Job, images: Selection, logits: np.ndarray) -> Predictions:
    task = task_for(job.settings)
    targets = task.targets(images, job.classes)
    return Predictions(task, logits, targets, np.array(images.indices), images.independent_units())


def score(job: Job, round_info: RoundInfo, data: ClientData, logits: Logits) -> Evaluation:
    task = task_for(job.settings)
    scores, sums = {}, {}
    for split, split_logits in logits.items():
        predictions = predictions_of(job, data[split], split_logits)
        scores[split] = task.score(predictions)
        if task.table_shapes(len(job.classes)) and _server_needs_sums(job, round_info, split):
            sums[split] = pack_counts(task.tables(predictions))
    return Evaluation(val=scores.get("val"), test=scores.get("test"), sums=sums)


def _server_needs_sums(job: Job, round_info: RoundInfo, split: str) -> bool:
    """Say whether anything reads a split's sums, which disclose more than its scores do."""
    if split == "test":
        return round_info.final
    task = task_for(job.settings)
    sets_threshold = round_info.final and task.is_binary(len(job.classes))
    return sets_threshold or task.selection_metric(job.settings).needs_every_class


def save_predictions(folder: Path, job: Job, data: ClientData, logits: Logits) -> None:
    """Store each example's result after the final evaluation, on the machine that holds it."""
    tensors = {}
    for split, split_logits in logits.items():
        prefix = PREDICTION_PREFIXES[split]
        predictions = predictions_of(job, data[split], split_logits)
        tensors[f"{prefix}logits"] = predictions.logits
        tensors[f"{prefix}labels"] = predictions.labels
        tensors[f"{prefix}indices"] = predictions.indices
        tensors[f"{prefix}patients"] = predictions.patients
    save_transient(folder / PREDICTIONS, tensors)

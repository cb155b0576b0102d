"""The scores over all the clients' test images together."""

from contextlib import suppress
from typing import Any

import numpy as np

from fl_sim.basics.errors import MachineError
from fl_sim.basics.tensor_files import load_transient
from fl_sim.objectives.registry import objective_for
from fl_sim.protocol.plan import SERVER
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.server.state import State
from fl_sim.server.totals import overall_scores

_MOST_LOGITS = 2**26


def overall(folder: SharedFolder, state: State) -> dict[str, Any] | None:
    """From sums. A simulation also has each image's logits, which make the AUC exact."""
    plan, scores = state.plan, overall_scores(state, "test")
    size = sum(held.n_test for held in plan.holdings.values()) * len(plan.job.classes)
    if not scores or plan.settings.federation or size > _MOST_LOGITS:
        return scores
    objective, logits, targets = objective_for(plan.settings), [], []
    with suppress(MachineError):
        for name, evaluation in state.checkpoint.evaluations.items():
            if evaluation.test and name != SERVER:
                stored = load_transient(folder.predictions_file(name))
                logits.append(stored["logits"].copy())
                targets.append(stored["labels"].copy())
                if objective.score(logits[-1], targets[-1]) != evaluation.test:
                    return scores  # they are of a later round that was never committed
        scores["auc"] = objective.score(np.concatenate(logits), np.concatenate(targets))["auc"]
    return scores

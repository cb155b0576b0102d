import math

import numpy as np
import pytest

from fl_sim.aggregation.dp_ridge import clipped_sums
from fl_sim.tasks.multi_label import MultiLabel
from fl_sim.tasks.single_label import SingleLabel


@pytest.mark.parametrize("labels", [np.arange(30) % 3, np.arange(90).reshape(30, 3) % 2])
def test_no_unit_moves_the_closed_form_sums_by_more_than_root_two(labels):
    features = np.random.default_rng(0).normal(1, 1, (30, 5)) * 100
    units = np.repeat([0, 1, 2, 3], [1, 2, 7, 20])
    targets = (SingleLabel() if labels.ndim == 1 else MultiLabel()).ridge_targets(labels, 3)
    whole, moves = clipped_sums(features, targets, units), []
    for unit in range(4):
        rest = clipped_sums(
            *(one[units != unit] for one in (features, targets)), units[units != unit]
        )
        moves.append(math.sqrt(sum(np.square(whole[name] - rest[name]).sum() for name in whole)))
    assert moves == pytest.approx([math.sqrt(2)] * 4)

import numpy as np
from scipy.special import log_softmax

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.studies.compare.across_simulated import SiteFeatures, solve_head


def test_a_few_validation_images_that_are_all_right_leave_the_head_modest():
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    features = rng.normal(size=(2000, 40))
    features[:, 0] += 4 * labels
    features[60:70, 0] = 4 * labels[60:70]  # the validation images are easy ones
    parts = {"train": slice(60), "val": slice(60, 70)}
    site = SiteFeatures(
        *({name: one[at] for name, at in parts.items()} for one in (features, labels))
    )
    head = solve_head(ClosedFormHead(), [site], 2)
    logs = log_softmax(features @ head[:, :-1].T + head[:, -1], axis=1)
    losses = -logs[np.arange(2000), labels]
    assert 0.3 < losses[parts["val"]].sum() <= 1 and losses[70:].mean() < 0.3

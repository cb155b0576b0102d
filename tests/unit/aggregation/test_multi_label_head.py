import numpy as np
from multi_label_scans import drawn
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fl_sim.aggregation.multi_label_head import MultiLabelHead


def test_the_closed_form_head_is_scikit_learns_discriminant_for_each_finding():
    rng, marks = np.random.default_rng(0), drawn(200, 0)[1]
    features = rng.normal(size=(200, 6)) + marks @ rng.normal(size=(3, 6)) + 3
    labels = np.column_stack([marks, np.zeros(200), np.ones(200)])
    rule = MultiLabelHead(shrinkage=0.3, temperature=1, prior="federation")
    parts = [rule.statistics(features[at::2], labels[at::2], 5) for at in (0, 1)]
    sums = {key: parts[0][key] + parts[1][key] for key in parts[0]}
    head = rule.solved(sums | {"losses": np.zeros((1, 1, 1))}, "statistics")["head"]
    logits = features @ head[:, :-1].T + head[:, -1]
    for at, own in enumerate(marks.T):
        reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3).fit(features, own)
        np.testing.assert_allclose(logits[:, at], reference.decision_function(features), atol=1e-3)
    assert logits[:, 3].max() < -20 and logits[:, 4].min() > 20

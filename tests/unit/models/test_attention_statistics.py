import numpy as np
import pytest
from scipy import stats

from fl_sim.models.attention_statistics import repeated_measures_anova


def test_the_anova_of_two_experts_is_the_paired_t_test():
    table = np.random.default_rng(0).normal([0, 0.4], size=(30, 2))
    paired = stats.ttest_rel(*table.T)
    assert repeated_measures_anova(table) == pytest.approx([paired.statistic**2, paired.pvalue])

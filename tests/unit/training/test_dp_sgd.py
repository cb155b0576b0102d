import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import TINY, prepare
from scipy import stats

from fl_sim.methods.registry import create_runner
from fl_sim.privacy.secure_random import Stream, simulated_secret
from fl_sim.protocol.plan import RoundInfo
from fl_sim.training import sampler, trainer
from fl_sim.training.privacy_costs import dp_sgd_for

NOISY = {"epsilon": 3, "partition": "iid"}


@pytest.mark.long
def test_a_step_adds_noise_of_the_stated_size_even_to_an_empty_batch(tiny, monkeypatch):
    given = {"method": "fedavg", "optimizer": "sgd", "lr": 1, "clip": 0.5, "rounds": 1}
    prepared = prepare(tiny | NOISY | given)
    runner, budget = (
        create_runner(prepared.plan.job, torch.device("cpu")),
        prepared.plan.budgets["c00"],
    )
    monkeypatch.setattr(trainer, "sample_units", lambda _, steps: [np.empty(0, int)] * steps)
    runner.weights.load(prepared.initial, {})
    runner.train("c00", RoundInfo(round=1, phase="train"), prepared.data["c00"], bytes(32))
    after = runner.weights.read(prepared.initial)
    change = np.concatenate([(after[name] - one).ravel() for name, one in prepared.initial.items()])
    (cost,) = budget.mechanisms
    expected = cost.noise * 0.5 * math.sqrt(cost.steps) / (cost.rate * budget.units)
    assert stats.kstest(change / expected, "norm").pvalue > 0.01


def test_each_patient_is_drawn_whole_and_by_its_own_chance(tiny, patients):
    prepared = prepare(tiny | {"data": patients, "epsilon": 3, "local_epochs": 400, "rounds": 1})
    runner = create_runner(prepared.plan.job, torch.device("cpu"))
    dp_sgd = dp_sgd_for(runner, "a", runner.phases["train"], prepared.data["a"]["train"], bytes(32))
    count, rate = prepared.plan.budgets["a"].units, dp_sgd.cost.rate
    batches = [dp_sgd.units[one] for one in sampler.sample_units(dp_sgd, dp_sgd.cost.steps)]
    assert {n for batch in batches for n in np.unique(batch, return_counts=True)[1]} == {3}
    sizes = [len(batch) / 3 for batch in batches]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx(
        stats.binom(count, rate).stats(), rel=0.1
    )
    with pytest.raises(RuntimeError, match="more steps than its budget"):
        next(sampler.sample_units(dp_sgd, 1))


def audited_epsilon(method, patients, trials=300):
    """The canary is a patient of 30 odd images. Half the runs fix a threshold, and half test it."""
    given = {"method": method, "data": patients, "epsilon": 1, "rounds": 1, "batch_size": 64}
    prepared = prepare(TINY | given | {"optimizer": "sgd", "lr": 1, "clip": 0.01})
    runner, train = (
        create_runner(prepared.plan.job, torch.device("cpu")),
        prepared.data["a"]["train"],
    )
    round_info, stranger = prepared.plan.round_info(1), prepared.data["b"]["train"].indices[:1]
    worlds = [train.indices, np.concatenate([train.indices, stranger.repeat(30)])]

    def sent(indices, secret):
        runner.weights.load(prepared.initial, {})
        runner.train("a", round_info, {"train": replace(train, indices=indices)}, secret)
        upload = runner.weights.read(runner.weights.sent_by("a", runner.phases[round_info.phase]))
        return np.concatenate([one.ravel() for one in upload.values()]).astype(float)

    direction = sent(worlds[1], bytes(32)) - sent(worlds[0], bytes(32))
    absent, present = (
        np.array([sent(one, simulated_secret(side, n)) @ direction for n in range(trials)])
        for side, one in enumerate(worlds)
    )

    def lower_bound(threshold, half):
        hits, alarms = ((one[half] > threshold).sum() for one in (present, absent))
        least = stats.binomtest(hits, trials // 2).proportion_ci().low
        most = stats.binomtest(alarms, trials // 2).proportion_ci().high
        return math.log(max(least - 1e-5, 1e-9) / most)

    first, second = slice(trials // 2), slice(trials // 2, None)
    thresholds = np.quantile(absent[first], [0.5, 0.8, 0.9, 0.95, 1])
    return lower_bound(max(thresholds, key=lambda one: lower_bound(one, first)), second)


@pytest.mark.parametrize("method", ["closed-form", "linear-probe"])
@pytest.mark.long
def test_an_audit_stays_under_the_claim_and_goes_over_it_without_noise(
    method, patients, monkeypatch
):
    monkeypatch.setattr("fl_sim.methods.linear_probe.LinearProbe.default_settings", {})
    assert audited_epsilon(method, patients) < 1
    monkeypatch.setattr(Stream, "normal", lambda _, *shape: np.zeros(shape))
    assert audited_epsilon(method, patients, trials=100) > 2

"""Differential privacy, against another accountant, a plain loop and an attacker."""

import json
import math
from dataclasses import replace
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch
from samples import (
    TINY,
    TINY_RESNET,
    TINY_VIT,
    command,
    flags,
    metrics,
    outcome,
    page_text,
    prepare,
    shared,
    split_of,
    write_patients,
    write_tiny_weights,
)
from scipy import stats

import fl_sim
from fl_sim.aggregation.private_ridge import clipped_sums
from fl_sim.methods.registry import METHODS, create_runner
from fl_sim.privacy.secure_random import Stream, simulated_secret
from fl_sim.protocol.plan import RoundInfo
from fl_sim.tasks.multi_label import MultiLabel
from fl_sim.tasks.single_label import SingleLabel
from fl_sim.training import gradient_clipping, sampler, trainer
from fl_sim.training.privacy_costs import dp_sgd_for

NOISY = {"epsilon": 3, "partition": "iid"}


def by_googles_accountant(mechanisms, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for one in mechanisms:
        event = dp_accounting.GaussianDpEvent(one["noise"])
        accountant.compose(dp_accounting.PoissonSampledDpEvent(one["rate"], event), one["steps"])
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    "given",
    [
        {"method": "closed-form", "epsilon": 1},
        {"method": "fedrep", "epsilon": 8, "delta": 1e-6},
        {"method": "lora", "head_init": "closed-form"},
    ],
)
def test_the_reported_epsilon_is_another_accountants_for_the_steps_taken(tiny, given, monkeypatch):
    def counted(dp_sgd, steps):
        taken.append(steps)
        return sampler.sample_units(dp_sgd, steps)

    taken = []
    monkeypatch.setattr(trainer, "sample_units", counted)
    privacy = fl_sim.run(**(settings := tiny | NOISY | given))["privacy"]
    assert 0.98 * settings["epsilon"] < privacy["epsilon"] <= settings["epsilon"]
    assert (privacy["unit"], privacy["delta"]) == ("image", given.get("delta", 1e-5))
    for own in privacy["clients"].values():
        theirs = by_googles_accountant(own["mechanisms"], privacy["delta"])
        assert theirs - 0.002 <= own["epsilon"] <= theirs + 0.02
    sampled = [m for own in privacy["clients"].values() for m in own["mechanisms"] if m["rate"] < 1]
    assert sum(taken) == sum(one["steps"] for one in sampled)


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].supports_dp])
def test_each_method_trains_and_sends_nothing_exact_about_its_training(tiny, traffic, method):
    fl_sim.run(**tiny | NOISY | {"method": method, "rounds": 1, "batch_size": 64})
    assert not any(record["left_out"] or record["train_loss"] for record in metrics("run"))
    for exchange in (one for one in traffic if one.kind == "train"):
        assert not any(report["peak_memory"] for report in json.loads(exchange.reply_text))
        assert not {"closed_form.counts", "cls_token"} & set(exchange.up["c00"])
    assert command("export", "run", "--client", "c00", "--out", "model")[0] == 0
    is_outside = "outside the differential privacy" in Path("model/model-card.md").read_text()
    assert is_outside == (method in ("fedbabu", "fedavg-ft"))


def by_a_plain_loop(model, loader, names, units, positions, clip):
    parameters, total = [model.get_parameter(name) for name in names], 0
    for unit in np.unique(units[positions]):
        gradients = []
        for position in np.flatnonzero(units == unit):
            logits = model.eval()(loader.images(np.array([position])))
            loss = torch.nn.functional.cross_entropy(
                logits, torch.tensor([loader.targets[position]])
            )
            gradients.append(torch.cat([g.ravel() for g in torch.autograd.grad(loss, parameters)]))
        mean = torch.stack(gradients).mean(dim=0)
        total = total + mean * min(1, clip / mean.norm())
    return total


@pytest.mark.parametrize("unit", ["image", "patient", "patient in parts"])
@pytest.mark.parametrize(
    "method", ["linear-probe", "lora", "ffa-lora", "fedperfix-prefix-only", "fedperfix", "fedbn"]
)
def test_clipped_gradients_are_a_plain_loops_with_every_speed_up(
    tiny, patients, method, unit, monkeypatch
):
    monkeypatch.setattr("fl_sim.models.speedups.onednn.onednn_is_faster", lambda: True)
    monkeypatch.setattr("fl_sim.models.speedups.onednn._LEAST_MULTIPLICATIONS", 0)
    if unit == "patient in parts":  # as when one patient's gradients do not fit in memory
        monkeypatch.setattr(gradient_clipping, "_MOST_GRADIENT_NUMBERS", 1)
    given = {"method": method, "model_args": TINY_VIT | {"init_values": 0.5}, "epsilon": 3}
    given |= (
        {"partition": "iid"} if unit == "image" else {"data": patients, "partition": "manifest"}
    )
    prepared = prepare(tiny | given | {"clip": 0.7, "batch_size": 200})
    job, client = prepared.plan.job, prepared.plan.job.clients[0]
    fast, plain = (create_runner(job, torch.device("cpu"), speedups) for speedups in (True, False))
    rng, data, seen = np.random.default_rng(0), prepared.data[client], []
    trained = [name for name, spec in fast.specs.items() if spec.role != "frozen"]
    moved = {n: t + rng.normal(0, 0.1, t.shape).astype("f4") for n, t in fast.read(trained).items()}
    for runner in (fast, plain):
        runner.weights.load(moved, moved)

    def watched(parameters, loss_of, positions, dp_sgd, real=gradient_clipping.clipped_sum):
        sums = real(parameters, loss_of, positions, dp_sgd)
        seen.append((torch.cat(sums).float(), positions, dp_sgd.units))
        return sums

    monkeypatch.setattr(gradient_clipping, "clipped_sum", watched)
    fast.train(client, RoundInfo(round=1, phase=list(fast.phases)[-1]), data, bytes(32))
    (total, positions, units), loader = seen[0], plain.loader(data, "train")
    assert len(positions) == len(set(units)) * (1 if unit == "image" else 3)
    names = [name for name, _ in plain.model.named_parameters() if name in trained]
    expected, unclipped = (
        by_a_plain_loop(plain.model, loader, names, units, positions, clip) for clip in (0.7, 1e9)
    )
    torch.testing.assert_close(total, expected, atol=2e-5, rtol=1e-4)
    assert (unclipped - expected).norm() > 0.01
    assert type(fast.model).__name__ == "ClassTokenViT"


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


@pytest.mark.parametrize(("uses_secagg", "sites_worth"), [(False, 3), (True, 1)])
def test_closed_form_noise_is_shared_only_under_masks(tiny, monkeypatch, uses_secagg, sites_worth):
    given = tiny | NOISY | {"method": "closed-form", "secure_aggregation": uses_secagg}
    given["model_args"] = TINY_VIT | {"embed_dim": 64}
    (cost,) = fl_sim.run(**given)["privacy"]["clients"]["c00"]["mechanisms"]
    monkeypatch.setattr(Stream, "normal", lambda _, *shape: np.zeros(shape))
    fl_sim.run(**given | {"out": "quiet"})
    noise = shared("run")["closed_form.products"] - shared("quiet")["closed_form.products"]
    assert noise.std() == pytest.approx(cost["noise"] * math.sqrt(2 * sites_worth), rel=0.04)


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


@pytest.mark.parametrize("grouped", [False, True])
def test_one_more_unit_moves_no_other_between_splits_or_out_of_the_subset(grouped):
    manifest = Path(write_patients(Path("scans"), 90))
    rows = [row if grouped else row.rpartition(",")[0] for row in manifest.read_text().splitlines()]
    sides = []
    for kept in (rows, rows[: -3 if grouped else -1]):
        manifest.write_text("\n".join(kept))
        split = split_of(data=manifest, epsilon=1, subset=0.7, val_fraction=0.2)
        sides.append(
            {
                one.cache.describe(index): name
                for data in split.clients.values()
                for name, one in data.items()
                for index in one.indices
            }
        )
    assert sides[1].items() <= sides[0].items()
    shares = [list(sides[0].values()).count(name) / 270 for name in ("train", "val", "test")]
    assert shares == pytest.approx([0.7 * 0.55, 0.7 * 0.2, 0.7 * 0.25], abs=0.1)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "apfl"}, "apfl trains in its own way"),
        ({"method": "faulty:Faulty"}, "trains in its own way"),
        ({"method": "a2xp"}, "trains in its own way"),
        ({"class_weights": "balanced"}, "depend on all the labels"),
        ({"compile": True}, "bypasses the hooks"),
        (TINY_RESNET | {"method": "fedbn"}, "BatchNorm's statistics"),
        (
            {"method": "fedavg", "model": "test_convnext", "model_args": {}, "image_size": 32},
            "no plain ViT",
        ),
        (
            {"method": "fedavg", "model_args": TINY_VIT | {"global_pool": "map"}},
            "no gradient by image for attn_pool.latent",
        ),
        ({"method": "closed-form", "method_args": "prior=own"}, "prior=own needs exact counts"),
        ({"method": "closed-form", "method_args": "rule=discriminant"}, "is the ridge rule"),
        ({"epsilon": 0}, "epsilon"),
        ({"delta": 1}, "delta"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_before_training(tiny, given, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**tiny | NOISY | given)
    assert not Path("run").exists()


def test_a_frozen_resnets_head_takes_noise_and_a_users_loop_does_not(tiny):
    given = tiny | NOISY | TINY_RESNET | {"method": "linear-probe", "batch_size": 64}
    assert not fl_sim.run(**given)["left_out"]
    with pytest.raises(fl_sim.InputError, match="need fl-sim's own loop"):
        fl_sim.strategies.FedAvg(**tiny | NOISY)


def test_a_run_resumes_to_the_same_bits_and_cannot_be_extended(tiny):
    def interrupt(_):
        raise KeyboardInterrupt

    given = tiny | NOISY | {"augment": "crop"}
    with pytest.raises(KeyboardInterrupt):
        fl_sim.run(**given, on_round=interrupt)
    for change, cause in (({"rounds": 3}, "noise was sized"), ({"epsilon": 8}, "epsilon was 3")):
        with pytest.raises(fl_sim.InputError, match=cause):
            fl_sim.run(**given | change)
    fl_sim.run(**given)
    fl_sim.run(**given | {"out": "whole"})
    assert outcome("run") == outcome("whole")


@pytest.mark.report
@pytest.mark.long
def test_a_sweep_says_what_it_spends_and_each_report_states_its_privacy(patients):
    weights = write_tiny_weights(Path("tiny.safetensors").absolute())
    Path("grid.toml").write_text('[grid]\nepsilon = [1, 8, "off"]\n')
    given = TINY | {"data": patients, "method": "closed-form", "weights": weights, "out": "grid"}
    status, _, errors = command("sweep", "grid.toml", *flags(given))
    assert status == 0, errors
    assert errors.index("2 runs with noise would spend an epsilon of up to 9") < errors.index(
        "cell 1/"
    )
    assert "The cost of privacy" in page_text("grid/report.html")
    page, plain = (
        page_text(*Path("grid").glob(f"cells/*-{e}-seed*/report.html")) for e in (8, "off")
    )
    for words in (
        "for each patient at a site, with ε at most 8",
        "spends the sum",
        "not protected",
    ):
        assert words in page
    assert "no differential privacy" in plain and "ε" not in plain

"""Differential privacy, against another accountant, a plain loop and an attacker."""

import math
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
from samples import (
    TINY,
    TINY_RESNET,
    TINY_VIT,
    command,
    flags,
    outcome,
    page_text,
    shared,
    write_tiny_weights,
)

import fl_sim
from fl_sim.privacy.secure_random import Stream
from fl_sim.training import sampler, trainer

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
@pytest.mark.long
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


@pytest.mark.parametrize(("uses_secagg", "sites_worth"), [(False, 3), (True, 1)])
def test_closed_form_noise_is_shared_only_under_masks(tiny, monkeypatch, uses_secagg, sites_worth):
    given = tiny | NOISY | {"method": "closed-form", "secure_aggregation": uses_secagg}
    given["model_args"] = TINY_VIT | {"embed_dim": 64}
    (cost,) = fl_sim.run(**given)["privacy"]["clients"]["c00"]["mechanisms"]
    monkeypatch.setattr(Stream, "normal", lambda _, *shape: np.zeros(shape))
    fl_sim.run(**given | {"out": "quiet"})
    noise = shared("run")["closed_form.products"] - shared("quiet")["closed_form.products"]
    assert noise.std() == pytest.approx(cost["noise"] * math.sqrt(2 * sites_worth), rel=0.04)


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
            "no per-sample gradient for attn_pool.latent",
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


@pytest.mark.long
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

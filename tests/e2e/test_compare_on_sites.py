"""`compare` on real sites: folds, and what their policies let it measure across sites."""

from pathlib import Path

import pytest
from clinic import point_sites, rows_where, write_clinic
from local_sites import entries
from samples import write_tiny_weights

import fl_sim
from fl_sim.site.policy import read_policy

ON_SITES = {"federation": "kit", "site_timeout": 0.01}


@pytest.fixture
def given(pretrained, sites):
    sites.serve_launcher()
    Path("weights").mkdir()
    weights = write_tiny_weights(Path("weights/w.safetensors").absolute())
    return pretrained | {"weights": weights, "candidates": "closed-form", "report": False}


@pytest.fixture
def data():
    return write_clinic("all.csv", range(240), sites="abc", grades=2)


@pytest.mark.long
def test_only_a_site_that_shares_its_model_has_it_scored_elsewhere(sites, given, data):
    point_sites(sites, data, evaluate=True)
    sites.point("a", Path("a.csv"), evaluate=True, share_model=True)
    real = fl_sim.compare(**given, **ON_SITES, out="real")
    simulated = fl_sim.compare(**given, data=data, out="simulated")
    assert list(real["cross_site"]) == ["a", "federated"]
    assert [len([one for one in entries(s, "model") if one.get("tensors")]) for s in "abc"] == [
        *(1, 0, 0)
    ]
    for site in "abc":
        for model in ("a", "federated"):
            ours, theirs = (one["cross_site"][model][site][0] for one in (real, simulated))
            assert ours == pytest.approx(theirs, abs=0.5)
        ours, theirs = (one["unseen_site"][site] for one in (real, simulated))
        assert ours["images"] == theirs["images"] == 160
        assert ours["accuracy"][0] == pytest.approx(theirs["accuracy"][0])
    assert real["unseen_site"]["b"]["borrowed_from"]["a"][0] == pytest.approx(
        simulated["unseen_site"]["b"]["borrowed_from"]["a"][0], abs=0.5
    )


def test_a_site_refuses_to_send_its_model_unless_its_policy_says_so_and_it_trained_alone(
    sites, given, data
):
    point_sites(sites, data)
    sites.point("a", Path("a.csv"), share_model=True)
    run = {key: value for key, value in given.items() if key != "candidates"}
    jobs = {}
    for scope in ("alone", "federated"):
        sites.train(**run | {"method": "fedrep", "scope": scope, "rounds": 1, "out": scope})
        jobs[scope] = sites.job_of(scope)
    assert "head.weight" in sites.executor().fetch_model(jobs["alone"], "a")
    with pytest.raises(fl_sim.InputError, match="`share-model = true`"):
        sites.executor().fetch_model(jobs["alone"], "b")
    with pytest.raises(fl_sim.InputError, match="only a model that the site has trained alone"):
        sites.executor().fetch_model(jobs["federated"], "a")
    with pytest.raises(fl_sim.InputError, match="no `epsilon` covers"):
        read_policy({"share-model": True, "epsilon": 8})


@pytest.mark.long
def test_real_sites_have_the_simulations_folds(sites, given, data):
    point_sites(sites, data, methods=["closed-form"])
    real = fl_sim.compare(**given, **ON_SITES, folds=2, out="real")
    simulated = fl_sim.compare(**given, data=data, folds=2, out="simulated")
    assert "no site's policy has `evaluate = true`" in real["summary"][-1]
    for name, one in real["candidates"].items():
        assert one["validation"] == pytest.approx(simulated["candidates"][name]["validation"])
        assert one["test"][0] == pytest.approx(simulated["candidates"][name]["test"][0], abs=0.5)


def test_a_site_with_a_privacy_limit_refuses_folds_and_spends_nothing(sites, given, data):
    point_sites(sites, data)
    own = rows_where(data, "a.csv", lambda row: row["client"] == "a")
    sites.point("a", own, epsilon=8, classes=["0", "1"])
    with pytest.raises(fl_sim.InputError, match="Leave out `folds`"):
        fl_sim.compare(**given, **ON_SITES, epsilon=1, folds=5, out="out")
    assert not entries("a") and not Path("out").exists()

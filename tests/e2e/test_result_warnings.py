"""A result that is wrong, partial or worse than before says so."""

import csv
import json
from pathlib import Path

import pytest
from samples import command, doubts, flags, metrics, private, write_classes

import fl_sim
from fl_sim.io.tensors import load_tensors, save_tensors


def table():
    with Path("run/table.csv").open() as file:
        return list(csv.DictReader(file))


def cell(pattern):
    (path,) = Path("run/cells").glob(f"{pattern}*/summary.json")
    return path, json.loads(path.read_text())


def test_apfl_trains_its_two_models_apart_by_default_and_in_its_preset(tiny):
    for preset, out in (([], "default"), ("apfl", "preset")):
        small = {"model": "vit_mini", "image_size": 8, "method": "apfl", "out": out}
        assert doubts(fl_sim.run(preset=preset, **tiny | small)) == []
        assert "apart = true" in Path(out, "config.toml").read_text()
        assert private(out, "c00")["alpha"].item() == 0.25
    errors = command("run", *flags(tiny), "--method", "apfl", "--method-args", "adaptive=true")[2]
    assert "`adaptive` does not apply" in errors


def test_a_collapsed_alpha_is_a_warning(tiny):
    settings = tiny | {"method": "apfl", "method_args": "apart=false", "lr": 1e-4}
    assert doubts(fl_sim.run(**settings)) == []
    tensors, note = load_tensors(state := Path("run/clients/c01/state-000002.safetensors"))
    save_tensors(state, tensors | {"alpha": tensors["alpha"] / 100}, note)
    (warning,) = doubts(fl_sim.run(**settings | {"rounds": 3}))
    assert "on 1 of 3 clients (c01), APFL's alpha has collapsed" in warning


@pytest.mark.report
def test_a_mean_over_survivors_is_marked_wherever_it_is_shown(tiny):
    settings = tiny | {"clients": 8, "method": "faulty:Unscored", "method_args": "clients=c01+c05"}
    status, output, errors = command("run", *flags(settings))
    assert (status, output.splitlines()[-2].endswith(", over 6 of 8 clients")) == (0, True)
    assert "% (6 of 8 clients)" in errors
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["clients_scored"] == 6
    assert "over 6 of 8 clients: the last round has no score for c01, c05" in summary["warnings"][0]
    assert summary["warnings"][0] in Path("run/report.html").read_text().partition("<h2>")[0]


def test_a_sweep_marks_survivors_and_compares_only_the_clients_that_both_scored(tiny):
    Path("grid.toml").write_text(
        'grid.method = ["local", "lossy"]\n'
        'methods.lossy = { method = "faulty:Unscored", method-args = "clients=c01" }'
    )
    _, output, _ = command("sweep", "grid.toml", *flags(tiny))
    assert "| lossy (2 of 3 clients) |" in output
    assert "2 of 3 clients" in Path("run/report.html").read_text().partition("<h2>")[0]
    ours, local = (cell(name)[1]["clients"] for name in ("lossy", "local"))
    gains = [ours[name]["accuracy"] - local[name]["accuracy"] for name in ("c00", "c02")]
    row = table()[1]
    assert float(row["gain_over_baseline"]) == pytest.approx(sum(gains) / 2)
    assert (row["clients_scored"], row["clients_in_all"]) == ("2", "3")


@pytest.mark.parametrize(
    ("scores", "chosen"),
    [
        ({"c01": [90, None, 90], "none": [40, 40, 40]}, "none"),
        ({"c01": [50, None, 90], "c02": [60, 10, None]}, "c02"),
    ],
)
@pytest.mark.long
def test_a_search_never_prefers_a_cell_for_losing_clients(tiny, scores, chosen):
    Path("grid.toml").write_text(f"[grid]\n[search]\nmethod-args.clients = {list(scores)}")
    command("sweep", "grid.toml", *flags(tiny), "--method", "faulty:Unscored")
    for point, values in scores.items():
        path, summary = cell(f"*clients-{point}")
        for client, value in zip(summary["clients"].values(), values, strict=True):
            assert (client["val_accuracy"] is None) == (value is None)
            client["val_accuracy"] = value
        kept = [value for value in values if value]
        path.write_text(json.dumps(summary | {"val_accuracy": sum(kept) / len(kept)}))
    command("report", "run")
    assert table()[0]["chosen"] == f"clients={chosen}"
    assert "(2 of 3 clients)" in Path("run/table.md").read_text().partition("## Search")[2]


def test_clients_of_one_name_are_not_paired_across_different_splits(tiny):
    Path("grid.toml").write_text('grid.method = ["local", "fedrep"]\nmethods.local.alpha = 100')
    _, output, _ = command("sweep", "grid.toml", *flags(tiny))
    assert (table()[1]["beat_local_percent"], table()[1]["gain_over_baseline"]) == ("", "")
    assert "fedrep and local have different splits" in output


def test_warnings_about_the_data_and_the_network_stay_with_the_result(tiny):
    summary = fl_sim.run(**tiny, method="linear-probe", partition="iid")
    assert "weights are random" in summary["warnings"][0]
    command("export", "run", "--out", "model")
    assert fl_sim.load("model").warnings == summary["warnings"]
    assert metrics("run")[-1]["round"] == fl_sim.load("model").round


def test_onboarding_says_when_it_made_the_model_worse(tiny, domains):
    fl_sim.run(**tiny | {"data": domains, "rounds": 6, "lr": 0.003, "method": "fedavg"})
    write_classes(Path("new/train"), seed=50, classes=("dot", "ring", "bar"))  # mislabelled
    write_classes(Path("new/test"), seed=51)
    status, _, errors = command("onboard", "run", "--data", "new", "--out", "model", "--lr", 0.01)
    summary = json.loads(Path("model/summary.json").read_text())
    assert (status, summary["accuracy_after"] < summary["accuracy_before"]) == (0, True)
    assert "warning: onboarding made the model worse" in errors
    assert "made the model worse" in summary["warnings"][-1]

"""The speed benchmark compares like with like. Nothing here depends on a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from arithmetic import count_operations
from contenders import HERE, Entry
from races import run_entry
from samples import prepare
from workloads import SMALL, generate

import fl_sim


@pytest.mark.engine
@pytest.mark.parametrize("rival", ["plain loop", pytest.param("Flower", marks=pytest.mark.slow)])
@pytest.mark.long
def test_a_rival_trains_the_model_that_fl_sim_does(rival, tmp_path):
    """With one batch to an epoch and every client in each round, no random choice is left."""
    settings = SMALL | generate(tmp_path, 2, train=90, test=10)
    split = Path(settings["partition"])  # 150 and 30 images, so that the mean's weights matter
    split.write_text(split.read_text().replace("c0001,train", "c0000,train", 60))
    settings |= {"rounds": 2, "fraction": 1.0, "batch_size": 150, "engine": "inline", "out": "own"}
    clients = fl_sim.run(**settings)["clients"].values()
    prepared = prepare(settings)
    operations = count_operations(prepared.plan.job, prepared.data["c0000"], shortcuts=False)
    entry = Entry(prepared.plan, tmp_path / "entry")
    result = run_entry(rival, entry, operations)
    last = json.loads((entry.out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["test_loss"] == pytest.approx(sum(one["loss"] for one in clients) / 2, abs=1e-4)
    assert result.round_operations == 180 * operations.train + 20 * operations.evaluate


@pytest.mark.long
def test_the_gpu_benchmark_says_that_it_skips_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = [sys.executable, HERE / "speed.py", "--out", "out", "--parts", "gpu-bf16", "gpu-steps"]
    subprocess.run(words, check=True)
    assert (tmp_path / "out/speed.md").read_text().count("needs a CUDA GPU") == 2

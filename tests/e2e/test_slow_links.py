"""Real sites on a slow link, and on a full disk."""

import errno
import json
import logging
import os
import subprocess
from pathlib import Path

import pytest
from processes import wait_for
from safetensors import SafetensorError
from samples import FL_SIM, TINY, metrics, outcome, provision, write_domains
from slow_link import slow_link

import fl_sim
from fl_sim.engines.processes import free_port, is_listening

TWELVE_MEGABYTES = TINY | {
    "method": "fedavg",
    "model_args": {"embed_dim": 256, "depth": 4, "num_heads": 4},
    "rounds": 1,
    "lr": 1e-4,
    "report": False,
}


@pytest.fixture
def federation(programs):
    """A server, and a function that starts one of the sites a, b and c."""
    data, port = write_domains(Path("data").absolute(), "abc"), free_port()
    kits = provision(sites="a,b,c", port=port)
    programs.start([*FL_SIM, "serve", kits / "server"])
    wait_for(lambda: is_listening(port))

    def start(name, *more, through=port):
        (file,) = (kits / name).glob("*.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"port": through}))
        return programs.start([*FL_SIM, "site", kits / name, "--data", data / name, *more], name)

    return start, port


@pytest.mark.slow
def test_a_site_on_half_a_megabit_finishes_or_is_the_only_one_left_out(federation):
    """It takes a quarter of an hour, nearly all of it spent waiting."""
    start, port = federation
    with slow_link(relay_port := free_port(), port, mbits=0.5, delay=0.2) as upward:
        start("a"), start("b"), start("c", through=relay_port)
        summary = fl_sim.run(**TWELVE_MEGABYTES, federation="kits/server", out="real")
        assert summary["left_out"] == []
        assert 12e6 < summary["bytes_up"] / 3 < upward.bytes < 1.2 * summary["bytes_up"] / 3
        fl_sim.run(**TWELVE_MEGABYTES, data="data", partition="domain", out="simulated")
        assert outcome("real", states=False) == outcome("simulated", states=False)

        # The slow site downloads this in 26 s, and so is uploading when the time runs out.
        hurried = {"model_args": {"embed_dim": 128, "depth": 2, "num_heads": 4}, "rounds": 2}
        hurried |= {"round_timeout": 40, "out": "hurried"}
        fl_sim.run(**TWELVE_MEGABYTES | hurried, federation="kits/server")
    records = metrics("hurried")
    assert [record["trained"] for record in records] == [["a", "b"]] * 2
    assert [list(record["left_out"]) for record in records] == [["c"]] * 2
    assert all(record["seconds"] < 2 * 40 + 10 for record in records)


def test_a_run_says_how_long_its_transfers_take(sites, caplog):
    caplog.set_level(logging.INFO, "fl_sim")
    summary = sites.train(**TWELVE_MEGABYTES, round_timeout=100)
    assert summary["bytes_up"] / 3 == pytest.approx(12.7e6, rel=0.005)
    assert (
        "a site downloads 12.7 MB and uploads 12.7 MB, which takes 2 s at 100 Mbit/s, 20 s at "
        "10 Mbit/s, 7 min at 0.5 Mbit/s. Below 2 Mbit/s, that alone exceeds round-timeout (100 s)."
    ) in caplog.text


def test_the_server_hears_that_a_sites_disk_is_full(sites, monkeypatch):
    def write_state(tensors, path, metadata, real=fl_sim.io.tensors.save_file):
        if path.absolute().is_relative_to(Path("b").absolute()):
            raise SafetensorError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")
        real(tensors, path, metadata)

    prepared = sites.prepare(rounds=1)
    monkeypatch.setattr("fl_sim.io.tensors.save_file", write_state)
    (left_out,) = sites.play(prepared)["left_out"]
    assert (left_out["client"], left_out["reason"]) == ("b", "its disk is full")


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk, which needs root")
def test_a_full_disk_is_named_at_once_to_both_sides_and_the_site_recovers(federation, programs):
    start, _ = federation
    (disk := Path("disk").absolute()).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)

    def fill_during_round_two(record):
        filler = disk / "filler"
        if record["round"] == 1:
            with pytest.raises(OSError, match="No space"):
                filler.write_bytes(bytes(9 * 2**20))
        elif record["left_out"]:
            wait_for(lambda: "is full" in site.log.read_text(), 20)
            filler.unlink(missing_ok=True)

    try:
        start("a"), start("b")
        site = start("c", "--state", disk / "state")
        settings = TINY | {"rounds": 40, "round_timeout": 60, "report": False, "out": "real"}
        fl_sim.run(**settings, federation="kits/server", on_round=fill_during_round_two)
    finally:
        programs.stop()
        subprocess.run(["umount", "--lazy", disk], check=True)
    failures = [record for record in metrics("real") if record["left_out"]]
    assert failures and all(record["seconds"] < 30 for record in failures)
    assert all("its disk is full" in record["left_out"]["c"] for record in failures)
    assert metrics("real")[-1]["trained"] == ["a", "b", "c"]
    assert "died" not in site.log.read_text()

"""Caches and results that a power cut, an editor or another run has spoilt."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from samples import FL_SIM, TINY_VIT, command, flags, metrics, outcome

import fl_sim

DAMAGE = {
    "shared cut": ("shared.safetensors", lambda raw: raw[: len(raw) // 2]),
    "shared zeroed": ("shared.safetensors", lambda raw: raw[:-64] + bytes(64)),
    "summary cut": ("summary.json", lambda raw: raw[:50]),
    "summary zeroed": ("summary.json", lambda raw: bytes(len(raw))),
    "summary emptied": ("summary.json", lambda _: b'{"status": "completed"}'),
    "NULs after the metrics": ("metrics.jsonl", lambda raw: raw + bytes(99)),
    "NULs for their last line": ("metrics.jsonl", lambda raw: raw[:-30] + bytes(29) + b"\n"),
    "NULs for all of them": ("metrics.jsonl", lambda raw: bytes(len(raw))),
}


def test_frozen_features_are_not_shared_by_networks_that_differ_only_in_their_heads(tiny):
    def probe(heads, cache):
        arguments = TINY_VIT | {"num_heads": heads}
        given = {"model_args": arguments, "cache_dir": cache, "out": f"{cache}-{heads}"}
        fl_sim.run(**tiny | given, method="linear-probe", partition="iid")
        return outcome(given["out"])

    assert probe(2, "used") != probe(8, "used")
    assert probe(8, "used") == probe(8, "fresh")


@pytest.mark.parametrize("zeros", [slice(None), slice(-100, None)], ids=["all", "the end"])
@pytest.mark.parametrize("method", ["fedavg", "fedavg-ft"])
def test_decoded_images_that_have_turned_to_zeros_are_decoded_again(tiny, zeros, method):
    def spoil():
        (path,) = Path("cache").rglob("pixels.u8")
        raw, status = bytearray(path.read_bytes()), path.stat()
        raw[zeros] = bytes(len(raw[zeros]))
        path.write_bytes(raw)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    settings = tiny | {"cache_dir": "cache", "method": method, "clients": 1}
    fl_sim.run(**settings)
    command("export", "run", "--client", "c00", "--out", "whole")
    spoil()
    command("export", "run", "--client", "c00", "--out", "spoilt")
    assert len({Path(m, "model.safetensors").read_bytes() for m in ("whole", "spoilt")}) == 1
    spoil()
    assert "damaged; decoding again" in command("run", *flags(settings | {"out": "again"}))[2]
    assert outcome("again") == outcome("run")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("words", ["run", "report run", "export run --client c00 --out model"])
@pytest.mark.long
def test_a_damaged_result_is_rebuilt_from_the_checkpoint(tiny, damage, words):
    fl_sim.run(**tiny)
    name, spoil = DAMAGE[damage]
    whole = (path := Path("run", name)).read_bytes()
    path.write_bytes(spoil(whole))
    status, _, errors = command(*words.split(), *(flags(tiny) if words == "run" else ()))
    assert (status, path.read_bytes()) == (0, whole), errors


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.long
def test_a_run_with_a_damaged_result_is_extended_to_the_same_bits(tiny, damage):
    fl_sim.run(**tiny)
    name, spoil = DAMAGE[damage]
    Path("run", name).write_bytes(spoil(Path("run", name).read_bytes()))
    for out in ("run", "undisturbed"):
        fl_sim.run(**tiny | {"rounds": 3, "out": out})
    assert outcome("run") == outcome("undisturbed")


def test_metrics_that_the_checkpoint_cannot_rebuild_are_named(tiny, monkeypatch):
    monkeypatch.setattr("fl_sim.server.state._MAX_RECORD_CHARACTERS", 0)
    fl_sim.run(**tiny | {"rounds": 3})
    assert len(metrics("run")) == 3
    Path("run/metrics.jsonl").write_bytes(bytes(999))
    status, _, errors = command("run", *flags(tiny | {"rounds": 4}))
    assert (status, "metrics.jsonl is damaged from line 1" in errors) == (1, True)


def test_a_model_json_that_would_give_wrong_answers_is_refused_with_its_field(tiny):
    fl_sim.run(**tiny)
    command("export", "run", "--client", "c00", "--out", "model")
    about = json.loads((path := Path("model/model.json")).read_text())
    for field, value in [
        ("std", [0.5, 0, 0.5]),
        ("std", [-1, 1, 1]),
        ("mean", [0.5]),
        ("mean", [0.5, 0.5]),
        ("mean", [0.5, float("nan"), 0.5]),
        ("side", 0),
        ("stored_size", [0, 8]),
        ("classes", ["0", "0", "2"]),
        ("classes", ["0", "1"]),
        ("phase", "other"),
    ]:
        inner = {"preprocessing": about["preprocessing"] | {field: value}}
        path.write_text(json.dumps(about | ({field: value} if field in about else inner)))
        with pytest.raises(fl_sim.InputError, match=rf"model\.json.*{field}"):
            fl_sim.load("model")


@pytest.mark.long
def test_the_data_page_is_written_though_nobody_reads_the_output(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    given = {key: tiny[key] for key in ("data", "clients", "out")}
    done = subprocess.run(
        [*FL_SIM, "data", *flags(given)], stdout=writer, stderr=subprocess.PIPE, env=unbuffered
    )
    os.close(writer)
    assert (done.returncode, done.stderr, Path("run/data.html").exists()) == (141, b"", True)

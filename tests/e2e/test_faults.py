import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from samples import PREFIX_ARGS, command, flags, metrics, outcome, prepare, private, write_npz

import fl_sim
from fl_sim.engines.base import EngineSlot
from fl_sim.io import tensors as tensor_files
from fl_sim.io.locks import exclusive
from fl_sim.runs.execute.executor import Executor

FAULTY = {"method": "faulty:Faulty", "rounds": 3}


@pytest.mark.report
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise", "ZeroDivisionError"),
        ("nan", "NaN"),
        ("private-nan", "NaN"),
        ("shape", "not float32 (16,)"),
    ],
)
@pytest.mark.long
def test_a_faulty_client_is_left_out_of_that_round_and_named(tiny, fault, reason):
    summary = fl_sim.run(**tiny | FAULTY, method_args=f"fault={fault}")
    assert [record["trained"] for record in metrics(tiny["out"])] == [
        ["c00", "c01", "c02"],
        ["c00", "c02"],
        ["c00", "c01", "c02"],
    ]
    (entry,) = summary["left_out"]
    assert (entry["round"], entry["client"]) == (2, "c01")
    assert reason in entry["reason"]
    page = Path(tiny["out"], "report.html").read_text()
    assert reason in page
    assert "<b>" not in page
    fl_sim.run(**tiny | FAULTY | {"out": "raised"})  # whatever the fault, it leaves no trace
    assert outcome(tiny["out"])["tensors"] == outcome("raised")["tensors"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("clients=c00+c01", "below the quorum of 2"), ("fault=memory", "Lower `workers`")],
)
@pytest.mark.long
def test_a_run_that_cannot_go_on_exits_1_and_resumes(tiny, tmp_path, arguments, cause):
    settings = tiny | FAULTY | {"method_args": f"{arguments},cue={tmp_path / 'cue'}"}
    fl_sim.run(**settings | {"out": "undisturbed"})
    (tmp_path / "cue").touch()
    status, _, errors = command("run", *flags(settings))
    assert (status, len(metrics(tiny["out"]))) == (1, 1)
    assert cause in errors
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"
    (tmp_path / "cue").unlink()
    fl_sim.run(**settings)
    assert outcome(tiny["out"]) == outcome("undisturbed")


@pytest.mark.parametrize("victim", ["checkpoint", "state-000002", "exchange"])
@pytest.mark.long
def test_a_full_disk_spoils_nothing_that_was_committed(tiny, monkeypatch, victim):
    fl_sim.run(**tiny | {"out": "undisturbed"})
    fl_sim.run(**tiny | {"rounds": 1})
    save = tensor_files.save_file

    def filling(tensors, path, metadata):
        if victim in str(path.relative_to(tiny["out"])):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "save_file", filling)
        status, _, errors = command("run", *flags(tiny))
    assert status == 1
    assert "No space left" in errors
    fl_sim.run(**tiny)
    assert outcome(tiny["out"]) == outcome("undisturbed")


@pytest.mark.parametrize("file", ["checkpoint.safetensors", "clients/c01/state-000002.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [lambda raw: raw[:-9], lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), lambda _: b""],
    ids=["cut", "flipped", "empty"],
)
@pytest.mark.long
def test_a_damaged_file_is_named_and_nothing_else_is_touched(tiny, file, damage):
    fl_sim.run(**tiny)
    path, before = Path(tiny["out"], file), metrics(tiny["out"])
    path.write_bytes(damage(whole := path.read_bytes()))
    status, _, errors = command("run", *flags(tiny | {"rounds": 3}))
    assert (status, metrics(tiny["out"])) == (1, before)
    assert f"{path} is damaged" in errors
    path.write_bytes(whole)
    fl_sim.run(**tiny | {"rounds": 3})
    fl_sim.run(**tiny | {"rounds": 3, "out": "undisturbed"})
    assert outcome(tiny["out"]) == outcome("undisturbed")


def test_more_rounds_extend_a_run_that_has_moved_with_its_data(tiny, tmp_path):
    fl_sim.run(**tiny | {"rounds": 4, "out": "undisturbed"})
    fl_sim.run(**tiny)
    moved = {
        "out": shutil.move(tiny["out"], tmp_path / "moved"),
        "data": shutil.copy(tiny["data"], "copy.npz"),
    }
    fl_sim.run(**tiny | moved | {"rounds": 4}, workers=5, round_timeout=99)
    assert outcome("moved") == outcome("undisturbed")


def test_an_extension_that_committed_nothing_can_be_given_up(tiny):
    settings = tiny | FAULTY | {"method_args": "clients=c00+c01,round=3", "rounds": 2}
    fl_sim.run(**settings)
    finished = outcome("run")
    with pytest.raises(fl_sim.RunError):
        fl_sim.run(**settings | {"rounds": 9})
    fl_sim.run(**settings)
    assert outcome("run") == finished


def test_a_runs_own_config_repeats_it(tiny):
    fl_sim.run(**tiny)
    assert command("run", "run/config.toml", "--out", "again")[0] == 0
    assert outcome("again") == outcome("run")


def test_other_threads_resume_with_a_warning(tiny):
    fl_sim.run(**tiny)
    status, _, errors = command("run", *flags(tiny | {"rounds": 3, "threads": 2}))
    assert status == 0
    assert "threads was 1, and is now 2" in errors


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"lr": 0.5}, "lr was 0.01, and is now 0.5"),
        ({"method_args": "hidden=3"}, "method-args.hidden was 256, and is now 3"),
        ({"data": "other.npz"}, "data has changed: images of c00"),
        ({"rounds": 1}, "has committed 2"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference(tiny, change, shown):
    fl_sim.run(**tiny)
    write_npz("other.npz", seed=1)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"}
    status, _, errors = command("run", *flags(tiny | change))
    assert status == 2
    assert shown in errors
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_second_process_and_a_folder_of_other_things_are_refused(tiny):
    with exclusive(Path(tiny["out"])), pytest.raises(fl_sim.InputError, match="another process"):
        fl_sim.run(**tiny)
    Path("thesis").mkdir()
    Path("thesis/config.toml").write_text("mine")
    with pytest.raises(fl_sim.InputError, match="not a run folder"):
        fl_sim.run(**tiny | {"out": "thesis"})
    assert os.listdir("thesis") == ["config.toml"]


def test_disk_use_does_not_grow_with_rounds(tiny, monkeypatch):
    counts = []
    monkeypatch.setattr(
        "fl_sim.runs.execute.progress.Progress.show",
        lambda *_: counts.append(len(list(Path("run").rglob("*.safetensors")))),
    )
    fl_sim.run(**tiny | {"rounds": 8})
    assert counts[-2] == counts[1]
    assert private("run", "c00")


def test_a_run_from_before_its_method_gained_an_argument_resumes(tiny):
    fl_sim.run(**tiny)
    plan = json.loads(Path("run/run.json").read_text())
    del plan["job"]["settings"]["method_args"]["prefix"]
    Path("run/run.json").write_text(json.dumps(plan))
    assert fl_sim.run(**tiny | {"rounds": 3})["rounds"] == 3


def test_a_newer_format_is_refused(tiny):
    fl_sim.run(**tiny)
    Path("run/run.json").write_text('{"format": 99}')
    assert "Upgrade fl-sim" in command("report", "run")[2]


def run_until_killed(settings, instant):
    """SIGKILL this process at its `instant`th chance: in or after a write, or in training."""
    from fl_sim.training.trainer import Trainer

    passed = []

    def chance(name):
        passed.append(name)
        if len(passed) - 1 == instant:
            os.kill(os.getpid(), signal.SIGKILL)

    def saving(tensors, path, metadata, save=tensor_files.save_file):
        save(tensors, path, metadata)
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        chance(f"inside {path.name}")
        path.write_bytes(whole)

    def renaming(old, new, replace=Path.replace):
        replace(old, new)
        chance(f"after {new.name}")

    def stepping(*arguments, loss=Trainer._compute_loss):
        chance("training")
        return loss(*arguments)

    executor, prepared = Executor(EngineSlot(), report=lambda _: None), prepare(settings)
    tensor_files.save_file, Path.replace, Trainer._compute_loss = saving, renaming, stepping
    executor.run(prepared)
    Path(settings["out"]).with_suffix(".json").write_text(json.dumps(passed))


@pytest.mark.parametrize(
    ("method", "aggregator"),
    [
        ("fedperfix", "fedadam"),
        *(
            pytest.param(method, "mean", marks=pytest.mark.slow)
            for method in ("apfl", "scaffold", "a2xp", "prefix experts")
        ),
    ],
)
@pytest.mark.long
def test_sigkill_at_seeded_instants_repeats_no_committed_round_and_changes_no_bit(
    tiny, tiny_a2xp, tmp_path, method, aggregator
):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["fl_sim.runs.execute.executor", "fl_sim.client.runtime", __name__]
    )
    of_a2xp = {"a2xp": tiny_a2xp, "prefix experts": tiny_a2xp | {"method_args": PREFIX_ARGS}}
    settings = of_a2xp.get(method, tiny | {"rounds": 3, "method": method})
    settings["aggregator"] = aggregator

    def attempt(name, instant):
        # No embeddings kept from an earlier attempt, so that each passes the same instants.
        own = settings | {"out": tmp_path / name, "cache_dir": tmp_path / f"{name}-cache"}
        process = processes.Process(target=run_until_killed, args=(own, instant))
        process.start()
        process.join()
        return own, process.exitcode

    assert attempt("undisturbed", None)[1] == 0
    chances, rng = json.loads((tmp_path / "undisturbed.json").read_text()), random.Random(0)
    commits = [i for i, name in enumerate(chances) if name.startswith("inside checkpoint")]
    inside = commits[1:5] if method in of_a2xp else commits[2:3]  # in each of A2XP's phases
    for instant in [*inside, commits[1] + 1, commits[-1] + 1, *rng.sample(range(len(chances)), 4)]:
        own, status = attempt(f"killed-{instant}-{rng.random()}", instant)
        assert status == -signal.SIGKILL
        lines = own["out"] / "metrics.jsonl"
        committed = lines.read_text() if lines.exists() else ""
        fl_sim.run(**own)
        assert lines.read_text().startswith(committed), chances[instant]  # their seconds too
        assert outcome(own["out"]) == outcome(tmp_path / "undisturbed"), chances[instant]

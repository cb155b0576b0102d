import stat
from pathlib import Path

import pytest
from samples import command, kit

import fl_sim
from fl_sim.runs.folder import RunFolder


def run_id(out):
    return RunFolder(Path(out)).read_plan().job.run_id


@pytest.fixture
def own_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))


@pytest.mark.long
def test_clean_lists_first_and_then_removes_only_what_can_go(own_cache, sites):
    for out in ("first", "second"):
        sites.train(out=out, rounds=1)
    with pytest.raises(fl_sim.RunError):
        sites.train(method="faulty:Faulty", method_args="clients=a+b+c", out="third")
    (own := Path("cache/fl-sim/images/holiday/2020/beach.png")).parent.mkdir(parents=True)
    own.touch()
    rows = [line.split() for line in command("status", "a")[1].splitlines()[-3:]]
    assert [(row[0], row[2]) for row in rows] == [
        (run_id("third"), "unfinished"),
        (run_id("second"), "finished"),
        (run_id("first"), "finished"),
    ]
    before = set(Path().rglob("*"))
    listed = command("clean", "a")[1]
    assert run_id("first") in listed and "24 decoded images of 8 × 8" in listed
    assert set(Path().rglob("*")) == before
    assert command("clean", "a", "--yes")[0] == 0
    assert {one.name for one in Path("a/runs").iterdir()} == {run_id("second"), run_id("third")}
    assert own.exists() and not list(Path("cache").rglob("pixels.u8"))
    assert command("export", "a", "--run", run_id("second"), "--out", "model")[0] == 0
    assert sites.train(out="second", rounds=2)["clients_scored"] == 3


def test_cached_images_and_a_sites_state_are_for_their_owner_alone(own_cache, sites):
    sites.train(rounds=1)
    (pixels, *_) = Path("cache").rglob("pixels.u8")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (pixels, pixels.parent, Path("a"))]
    assert modes == [0o600, 0o700, 0o700]


def test_status_and_stop_on_a_server_that_is_not_running():
    kit()
    assert "not running" in command("status", "kits/server")[1]
    assert "never run here" in command("status", "kits/a")[1]
    assert command("stop", "kits/server")[:2] == (0, "no run is in progress\n")
    assert [command(*words)[0] for words in (("stop", "kits/a"), ("status", "kits"))] == [2, 2]

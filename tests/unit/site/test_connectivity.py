"""Seeing what a site does, tidying up after it, and learning why it cannot connect."""

import http.server
import socket
import stat
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from samples import command

import fl_sim
from fl_sim.deployment.kits import SiteKit
from fl_sim.deployment.presence import Presence
from fl_sim.engines.processes import free_port
from fl_sim.runs.folder import RunFolder
from fl_sim.site.connectivity import Correspondent, UnreachableError


def run_id(out):
    return RunFolder(Path(out)).read_plan().job.run_id


def kit(host="127.0.0.1"):
    command("provision", "--host", host, "--port", free_port(), "--sites", "a", "--out", "kits")
    return SiteKit(Path("kits/a").absolute())


@pytest.fixture
def own_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))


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


@contextmanager
def refusing_proxy(status):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        for spelling in (name, name.upper()):
            monkeypatch.delenv(spelling, raising=False)


@pytest.mark.parametrize(("status", "advice"), [(403, "only port 443"), (407, "USER:PASSWORD")])
def test_a_proxys_refusal_is_named_without_its_password(monkeypatch, shapes, status, advice):
    with refusing_proxy(status) as address:
        monkeypatch.setenv("https_proxy", f"http://kari:secret@{address}")
        code, _, errors = command("site", kit().path, "--data", shapes)
    assert (code, f"the proxy {address} answers {status}" in errors) == (1, True), errors
    assert advice in errors and "secret" not in errors


def test_a_name_that_does_not_resolve_and_a_closed_port_are_told_apart(monkeypatch):
    server = Correspondent(kit("localhost"))
    with pytest.raises(UnreachableError, match="nothing listens on its port"):
        server.ask()

    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(UnreachableError, match="the name localhost does not resolve"):
        server.ask()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"offset": -7.2}, "clock is 7 s ahead of the server's"),
        ({"offset": 400.2}, "clock is 400 s behind the server's"),
        ({"release": "0.9.1"}, f"server has fl-sim 0.9.1, and this site {fl_sim.__version__}"),
        ({"status": 404}, "server has fl-sim 0.1, and"),
    ],
)
def test_a_wrong_clock_and_another_release_stop_the_site(monkeypatch, shapes, answer, cause):
    def post(*_, **__):
        news = {"release": answer.get("release", fl_sim.__version__)}
        now = time.time() + answer.get("offset", 0)
        return httpx.Response(answer.get("status", 200), json=news | {"time": now})

    monkeypatch.setattr(httpx.Client, "post", post)
    status, _, errors = command("site", kit().path, "--data", shapes)
    assert (status > 0, cause in errors) == (True, True), errors


def test_the_server_logs_who_comes_goes_falls_silent_or_has_another_release(caplog, monkeypatch):
    caplog.set_level("INFO", "fl_sim")
    presence = Presence()
    presence.asks_for_news("a", fl_sim.__version__)
    for site, route in (("a", "activate-node"), ("a", "get-fab"), ("old", "activate-node")):
        presence.was_answered(site, route)
    assert list(presence.connected()) == ["a", "old"]
    presence.was_answered("old", "get-fab")
    presence.was_answered("old", "deactivate-node")
    monkeypatch.setattr("fl_sim.deployment.presence._SILENCE_SECONDS", 0)
    assert presence.connected() == {}
    assert [message.split(",")[0] for message in caplog.messages] == [
        "the site a has connected",
        "the site old has connected",
        "the site old has fl-sim 0.1",
        "the site old has left",
        "the site a has been silent for 0 s",
    ]

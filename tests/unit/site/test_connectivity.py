"""Seeing what a site does, tidying up after it, and learning why it cannot connect."""

import http.server
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import pytest
from samples import command, kit

import fl_sim
from fl_sim.site.connectivity import StatusClient, UnreachableError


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
    server = StatusClient(kit("localhost"))
    with pytest.raises(UnreachableError, match="nothing listens on its port"):
        server.fetch_status()

    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(UnreachableError, match="the name localhost does not resolve"):
        server.fetch_status()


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

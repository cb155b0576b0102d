import fl_sim
from fl_sim.deployment.presence import Presence


def test_the_server_logs_who_comes_goes_falls_silent_or_has_another_release(caplog, monkeypatch):
    caplog.set_level("INFO", "fl_sim")
    presence = Presence()
    presence.note_status_request("a", fl_sim.__version__)
    for site, route in (("a", "activate-node"), ("a", "get-fab"), ("old", "activate-node")):
        presence.note_fleet_request(site, route)
    assert list(presence.connected()) == ["a", "old"]
    presence.note_fleet_request("old", "get-fab")
    presence.note_fleet_request("old", "deactivate-node")
    monkeypatch.setattr("fl_sim.deployment.presence._SILENCE_SECONDS", 0)
    assert presence.connected() == {}
    assert [message.split(",")[0] for message in caplog.messages] == [
        "the site a has connected",
        "the site old has connected",
        "the site old has fl-sim 0.1",
        "the site old has left",
        "the site a has been silent for 0 s",
    ]

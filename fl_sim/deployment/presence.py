"""Which sites are connected, from the requests whose signatures the SuperLink has accepted."""

import datetime
import logging
import threading
import time

from fl_sim import __version__
from fl_sim.protocol.messages import is_compatible

log = logging.getLogger("fl_sim")

_SILENCE_SECONDS = 60  # after which Flower, too, takes a node for lost


class Presence:
    """Logs sites as they connect and leave, and warns of any with an incompatible release."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_heard: dict[str, float] = {}
        self._connected_since: dict[str, str] = {}
        self._releases: dict[str, str] = {}

    def note_status_request(self, site: str, release: str) -> None:
        with self._lock:
            if self._releases.get(site) != release and not is_compatible(release):
                self._warn_of_release(site, release[:20])
            self._releases[site] = release

    def note_fleet_request(self, site: str, route: str) -> None:
        with self._lock:
            if route == "deactivate-node":
                self._drop(site, "has left")
                self._releases.pop(site, None)
            elif route in ("activate-node", "send-node-heartbeat"):
                self._last_heard[site] = time.monotonic()
                if site not in self._connected_since:
                    now = datetime.datetime.now(datetime.UTC)
                    self._connected_since[site] = now.isoformat(timespec="seconds")
                    log.info("the site %s has connected", site)
            elif route == "get-fab" and site not in self._releases:
                self._releases[site] = "0.1"  # the only release that makes no status request
                self._warn_of_release(site, "0.1")

    def connected(self) -> dict[str, str]:
        """Return the connected sites, each with the time at which it connected."""
        with self._lock:
            for site, heard in list(self._last_heard.items()):
                if time.monotonic() - heard > _SILENCE_SECONDS:
                    self._drop(
                        site, f"has been silent for {_SILENCE_SECONDS} s, and counts as gone"
                    )
            return dict(sorted(self._connected_since.items()))

    def _drop(self, site: str, how: str) -> None:
        if self._connected_since.pop(site, None):
            del self._last_heard[site]
            log.info("the site %s %s", site, how)

    @staticmethod
    def _warn_of_release(site: str, release: str) -> None:
        log.warning(
            "the site %s has fl-sim %s, and this server %s. Install the same release there.",
            site,
            release,
            __version__,
        )

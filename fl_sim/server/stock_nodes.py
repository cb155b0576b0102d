"""Real sites on a stock Flower SuperLink, where each node says which site it is."""

import logging
import time
from collections import Counter
from collections.abc import Iterable

from flwr.serverapp import Grid

from fl_sim.protocol.messages import greeting, read_introduction
from fl_sim.protocol.wires import Wire
from fl_sim.server.transports import SiteTransport, send_and_collect
from fl_sim.utils.errors import InputError, RunError, listing
from fl_sim.utils.names import name_key

log = logging.getLogger("fl_sim")

_GREETING_SECONDS = 600  # in a simulation, Ray starts first
_UNKNOWN_NODE = -1


class StockNodeTransport(SiteTransport):
    """The transport to SuperNodes that have no provisioned key.

    Such a node has a new id whenever it starts, so each new node is asked which site it is.
    """

    def __init__(self, grid: Grid, wire: Wire | None = None) -> None:
        super().__init__(grid, {}, wire)
        self._names: dict[int, str] = {}
        self._faults: dict[int, str] = {}

    def gather(self, expected: int | None, timeout: float) -> list[str]:
        """Wait for the sites, and return their names. A simulation's workers give an empty list."""
        deadline = time.monotonic() + timeout
        logged_count = 0
        while True:
            online = self._greet_new_nodes()
            for node in online.intersection(self._faults):
                raise InputError(f"the SuperNode {node} cannot take part: {self._faults[node]}")
            names = [self._names[node] for node in online if node in self._names]
            if names and not any(names):
                return []
            if len(names) >= (expected or 1):
                _check_names(names)
                return sorted(names)
            if time.monotonic() > deadline:
                raise RunError(
                    f"{len(names)} of {expected or 1} nodes connected within site-timeout "
                    f"({timeout:g} s)."
                )
            if len(names) != logged_count:
                log.info("waiting for %s sites; so far there are %s", expected, listing(names))
                logged_count = len(names)
            time.sleep(0.1)

    def expect(self, sites: Iterable[str]) -> None:
        """Set the run's sites, whose nodes are found as they connect."""
        self.nodes = dict.fromkeys(sites, _UNKNOWN_NODE)

    def online(self, sites: Iterable[str]) -> list[str]:
        online = self._greet_new_nodes()
        # The node that was greeted last wins: Flower lists a killed node for another minute.
        latest = {name: node for node, name in self._names.items() if node in online}
        self.nodes = {site: latest.get(site, node) for site, node in self.nodes.items()}
        return [site for site in sites if site in latest]

    def _greet_new_nodes(self) -> set[int]:
        """Ask each new node for its site's name, and return the ids of all nodes online."""
        online = set(self.grid.get_node_ids())
        new_nodes = sorted(online.difference(self._names, self._faults))
        if not new_nodes:
            return online
        messages = [greeting(node, _GREETING_SECONDS) for node in new_nodes]
        replies, _ = send_and_collect(self.grid, messages, _GREETING_SECONDS, poll_seconds=0.05)
        for reply in replies:
            node = reply.metadata.src_node_id
            if node not in new_nodes:  # Flower itself answers for a node that has left
                continue
            try:
                self._names[node] = read_introduction(reply)
            except ValueError as error:
                self._faults[node] = str(error)[:500]
        return set(self.grid.get_node_ids())


def _check_names(names: list[str]) -> None:
    if not all(names):
        raise InputError(
            f"{names.count('')} of the {len(names)} SuperNodes have no `data` in their "
            "--node-config. Give it to all of them, or stop those."
        )
    for name, nodes in Counter(map(name_key, names)).items():
        if nodes > 1:
            raise InputError(
                f"{nodes} SuperNodes call themselves '{name}', which is by default their data's "
                "folder. Give each its own `name` in --node-config."
            )

"""Real sites on a SuperLink that is not ours, where each node says which site it is."""

import logging
import time
from collections import Counter
from collections.abc import Iterable

from flwr.serverapp import Grid

from fl_sim.protocol.messages import greeting, read_introduction
from fl_sim.protocol.wires import Wire
from fl_sim.server.transports import Sites, collect
from fl_sim.utils.errors import InputError, RunError, listing
from fl_sim.utils.names import name_key

log = logging.getLogger("fl_sim")

_GREETING_SECONDS = 600  # in a simulation, Ray starts first
_UNMET = -1


class StockNodes(Sites):
    """A SuperNode without a key has a new id whenever it starts, so newcomers are asked."""

    def __init__(self, grid: Grid, wire: Wire | None = None) -> None:
        super().__init__(grid, {}, wire)
        self._names: dict[int, str] = {}
        self._faults: dict[int, str] = {}

    def gather(self, expected: int | None, timeout: float) -> list[str]:
        """The sites' names; none if the nodes are a simulation's workers."""
        deadline, told = time.monotonic() + timeout, 0
        while True:
            online = self._meet()
            for node in online.intersection(self._faults):
                raise InputError(f"the SuperNode {node} cannot take part: {self._faults[node]}")
            names = [self._names[node] for node in online if node in self._names]
            if names and not any(names):
                return []
            if len(names) >= (expected or 1):
                return _distinct(names)
            if time.monotonic() > deadline:
                raise RunError(
                    f"{len(names)} of {expected or 1} nodes connected within site-timeout "
                    f"({timeout:g} s)."
                )
            if told != (told := len(names)):
                log.info("waiting for %s sites; so far there are %s", expected, listing(names))
            time.sleep(0.1)

    def expect(self, sites: Iterable[str]) -> None:
        self.nodes = dict.fromkeys(sites, _UNMET)

    def online(self, sites: Iterable[str]) -> list[str]:
        online = self._meet()
        # The one that was met last wins: Flower lists a killed node for another minute.
        latest = {name: node for node, name in self._names.items() if node in online}
        self.nodes = {site: latest.get(site, node) for site, node in self.nodes.items()}
        return [site for site in sites if site in latest]

    def _meet(self) -> set[int]:
        online = set(self.grid.get_node_ids())
        strangers = sorted(online.difference(self._names, self._faults))
        messages = [greeting(node, _GREETING_SECONDS) for node in strangers]
        for reply in collect(self.grid, messages, _GREETING_SECONDS, 0.05, until_error=False)[0]:
            if (node := reply.metadata.src_node_id) in strangers:  # else Flower says that it left
                try:
                    self._names[node] = read_introduction(reply)
                except ValueError as error:
                    self._faults[node] = str(error)[:500]
        return set(self.grid.get_node_ids()) if strangers else online


def _distinct(names: list[str]) -> list[str]:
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
    return sorted(names)

"""How the server receives uploads. A subclass undoes what clients do in client/sending.py."""

from fl_sim.server.requests import Exchange, LoadUpload, Responses
from fl_sim.server.screening import Screening, screen
from fl_sim.server.state import State
from fl_sim.server.transports import Transport


class Receiver:
    """The base receiver, which gets plain tensors and so can read each client's."""

    def wrap_exchange(self, exchange: Exchange, transport: Transport) -> Exchange:
        """Change how the clients are asked, for a whole run."""
        return exchange

    def screen(self, state: State, responses: Responses) -> Screening:
        """Decide which uploads count. `state` is the one that the clients trained from."""
        return screen(state, responses)

    def decode(
        self, state: State, weights: dict[str, int], load: LoadUpload
    ) -> tuple[dict[str, int], LoadUpload]:
        """Return the weight of each upload that the aggregators see, and a way to load it."""
        return weights, load

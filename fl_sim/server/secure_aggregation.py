"""Under masks, a round needs every site: a sum without one would reveal that site's update."""

import logging
import time

from fl_sim.server.requests import Exchange, Request, Responses
from fl_sim.server.transports import Transport
from fl_sim.utils.errors import listing

log = logging.getLogger("fl_sim")

_MOST_REPEATS = 5
PAUSE_SECONDS = 1.0


def waiting_for_all(exchange: Exchange, transport: Transport) -> Exchange:
    """It repeats a call when the absent are back. The others answer with their stored replies."""

    def ask_all(request: Request) -> Responses:
        responses = exchange(request)
        for _ in range(_MOST_REPEATS if request.kind != "finish" else 0):
            if not responses.absent:
                break
            log.warning(
                "round %d needs every site, and waits for %s.",
                request.round_info.round,
                listing(responses.absent),
            )
            time.sleep(PAUSE_SECONDS)
            if not transport.await_return(request.state.plan.settings.site_timeout):
                break
            responses = exchange(request)
        return responses

    return ask_all

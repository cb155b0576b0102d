"""Under masks, a round needs every site: a sum without one would reveal that site's update."""

import logging
import time

from fl_sim.server.calls import Answers, Call, Exchange
from fl_sim.server.transports import Transport
from fl_sim.utils.errors import listing

log = logging.getLogger("fl_sim")

_MOST_REPEATS = 5
PAUSE_SECONDS = 1.0


def waiting_for_all(exchange: Exchange, transport: Transport) -> Exchange:
    """It repeats a call when the absent are back. The others answer with their stored replies."""

    def call_all(call: Call) -> Answers:
        answers = exchange(call)
        for _ in range(_MOST_REPEATS if call.kind != "finish" else 0):
            if not answers.absent:
                break
            log.warning(
                "round %d needs every site, and waits for %s.",
                call.turn.round,
                listing(answers.absent),
            )
            time.sleep(PAUSE_SECONDS)
            if not transport.await_return(call.state.plan.settings.site_timeout):
                break
            answers = exchange(call)
        return answers

    return call_all

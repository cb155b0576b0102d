"""The server's side of secure aggregation: it waits for every site, and reads only their sum."""

import logging
import time

import numpy as np

from fl_sim.io.tensors import byte_count
from fl_sim.privacy.secure_aggregation import CHECK, decode_sum
from fl_sim.protocol.messages import ClientResult
from fl_sim.server.receiving import Receiver
from fl_sim.server.requests import Exchange, LoadUpload, Request, Responses
from fl_sim.server.screening import Screening
from fl_sim.server.state import State
from fl_sim.server.stopping import DivergedError
from fl_sim.server.transports import Transport
from fl_sim.utils.errors import listing

log = logging.getLogger("fl_sim")

_MAX_REPEATS = 5
PAUSE_SECONDS = 1.0


class SecureAggregationReceiver(Receiver):
    """The receiver under secure aggregation, where no single upload can be read."""

    def wrap_exchange(self, exchange: Exchange, transport: Transport) -> Exchange:
        """Repeat a request when absent sites are back. The others send their stored replies.

        A round needs every site, because a sum without one would reveal that site's update.
        """

        def ask_all(request: Request) -> Responses:
            responses = exchange(request)
            repeats = 0 if request.kind == "finish" else _MAX_REPEATS
            for _ in range(repeats):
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

    def screen(self, state: State, responses: Responses) -> Screening:
        """Check shapes and types, which is all that can be seen. Sites check their own numbers."""
        plan = state.plan
        phase, _ = plan.phase_at(state.round + 1)
        screening = Screening()
        for client in responses.succeeded():
            sent = phase.sends.get(client, plan.names("shared"))
            expected = {name: (plan.tensors[name].shape, "uint64") for name in sent}
            expected[CHECK] = (1,), "uint64"
            try:
                upload = responses.upload(client)
                found = {name: (array.shape, array.dtype.name) for name, array in upload.items()}
                if found != expected:
                    raise ValueError("it did not send the masked tensors that the round needs")
                screening.bytes_up += byte_count(upload)
            except (KeyError, ValueError) as error:
                screening.refused[client] = ClientResult(client=client, error=str(error)[:500])
        return screening

    def decode(
        self, state: State, weights: dict[str, int], load: LoadUpload
    ) -> tuple[dict[str, int], LoadUpload]:
        """Replace the uploads by one: the mean of the sites' weights, or their statistics' sum."""
        server_round = state.round + 1
        first = next(iter(weights))
        phase, _ = state.plan.phase_at(server_round)
        try:
            changes = decode_sum(map(load, weights))
        except FloatingPointError as error:
            raise DivergedError(f"in round {server_round}, {error}.", state.round) from error
        received = phase.receives.get(first, state.shared)
        divisor = sum(weights.values()) if phase.trains else 1
        precision = np.float32 if phase.trains else np.float64
        upload = {}
        for name, change in changes.items():
            start = state.shared[name] if name in received else 0
            upload[name] = np.asarray(change / divisor + start, precision)
        return {first: 1}, lambda _: upload

"""The receiver that a run's settings choose."""

from fl_sim.server.receiving import Receiver
from fl_sim.server.secure_aggregation import SecureAggregationReceiver
from fl_sim.settings.fields import Settings


def receiver_for(settings: Settings) -> Receiver:
    return SecureAggregationReceiver() if settings.uses_secagg else Receiver()

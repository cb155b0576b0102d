"""The default aggregator, which is FedAvg's weighted mean."""

from dataclasses import dataclass

from fl_sim.aggregation.aggregator import Aggregator


@dataclass(frozen=True)
class Mean(Aggregator):
    """The mean, weighted by the clients' numbers of training images (McMahan et al., 2017)."""

    supports_secure_aggregation = True

"""FedAvg, the baseline with one shared model."""

from dataclasses import dataclass

from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class FedAvg(Method):
    """FedAvg (McMahan et al., 2017): one model, averaged by the clients' numbers of images.

    Everything is shared, and nothing is private.
    """

    allowed_speedups = SPEEDUPS
    segmentation = True
    supports_dp = True
    supports_attention = True

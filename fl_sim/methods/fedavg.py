from dataclasses import dataclass

from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class FedAvg(Method):
    """One model, averaged by the clients' numbers of images (McMahan et al., 2017)."""

    allowed_speedups = SPEEDUPS
    supports_dp = True

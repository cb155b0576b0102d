from dataclasses import dataclass

from fl_sim.methods.base import Method


@dataclass(frozen=True)
class FedAvg(Method):
    """One model, averaged by the clients' numbers of images (McMahan et al., 2017)."""

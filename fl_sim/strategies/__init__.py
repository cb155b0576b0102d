"""Flower strategies for your own ServerApp. The modules inside this package are internal."""

from fl_sim.strategies.adapter import Federated
from fl_sim.strategies.exported import A2XP, APFL, FedAvg, FedBABU, FedBN, FedPerfix, FedRep

__all__ = ["A2XP", "APFL", "FedAvg", "FedBABU", "FedBN", "FedPerfix", "FedRep", "Federated"]

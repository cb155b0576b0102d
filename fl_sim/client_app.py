"""The Flower ClientApp, for `flwr run` and for use beside your own ServerApp."""

from fl_sim.client.app import app

__all__ = ["app"]

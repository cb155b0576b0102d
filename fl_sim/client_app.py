"""The Flower ClientApp, for `flwr run` and for use beside your own ServerApp."""

from fl_sim.clients.app import app

__all__ = ["app"]

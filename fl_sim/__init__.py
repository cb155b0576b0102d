"""Personalized federated learning for Vision Transformers, built on Flower.

The public interface is `__all__` here, `fl_sim.strategies.__all__`, and the two Flower apps
`fl_sim.server_app:app` and `fl_sim.client_app:app`. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_sim.basics.errors import InputError, RunError
from fl_sim.basics.imports import heavy_imports

if TYPE_CHECKING:
    from fl_sim import strategies
    from fl_sim.exports.standalone import load
    from fl_sim.launcher import run
    from fl_sim.methods.base import Method
    from fl_sim.methods.trainer import Trainer
    from fl_sim.models.layers import layer_names
    from fl_sim.site import Site

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Method",
    "RunError",
    "Site",
    "Trainer",
    "layer_names",
    "load",
    "run",
    "strategies",
]

# Imported on first use: PyTorch takes seconds to load, and several processes never need it.
_HOMES = {
    "Method": "fl_sim.methods.base",
    "Site": "fl_sim.site",
    "Trainer": "fl_sim.methods.trainer",
    "layer_names": "fl_sim.models.layers",
    "load": "fl_sim.exports.standalone",
    "run": "fl_sim.launcher",
    "strategies": "fl_sim.strategies",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fl_sim' has no attribute {name!r}")
    with heavy_imports():
        home = import_module(_HOMES[name])
        return home if name == "strategies" else getattr(home, name)

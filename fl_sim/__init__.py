"""Personalized federated learning for Vision Transformers, built on Flower.

The public interface is `__all__` here, `fl_sim.strategies.__all__`, and the two Flower apps
`fl_sim.server_app:app` and `fl_sim.client_app:app`. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_sim.utils.errors import InputError, RunError
from fl_sim.utils.imports import heavy_imports

if TYPE_CHECKING:
    from fl_sim import strategies
    from fl_sim.aggregation.aggregator import Aggregator
    from fl_sim.export.standalone import load
    from fl_sim.launcher import compare, evaluate, run, sweep
    from fl_sim.models.layers import classifier, layer_names
    from fl_sim.server.client_sampler import ClientSampler
    from fl_sim.site_client import Site
    from fl_sim.training.evaluator import Evaluator
    from fl_sim.training.method import Method
    from fl_sim.training.phases import Phase
    from fl_sim.training.trainer import Trainer

__version__ = "0.3.0"
__all__ = [
    "Aggregator",
    "ClientSampler",
    "Evaluator",
    "InputError",
    "Method",
    "Phase",
    "RunError",
    "Site",
    "Trainer",
    "classifier",
    "compare",
    "evaluate",
    "layer_names",
    "load",
    "run",
    "strategies",
    "sweep",
]

# Imported on first use: PyTorch takes seconds to load, and several processes never need it.
_MODULES = {
    "Aggregator": "fl_sim.aggregation.aggregator",
    "ClientSampler": "fl_sim.server.client_sampler",
    "Evaluator": "fl_sim.training.evaluator",
    "Phase": "fl_sim.training.phases",
    "Method": "fl_sim.training.method",
    "Site": "fl_sim.site_client",
    "Trainer": "fl_sim.training.trainer",
    "classifier": "fl_sim.models.layers",
    "compare": "fl_sim.launcher",
    "evaluate": "fl_sim.launcher",
    "layer_names": "fl_sim.models.layers",
    "load": "fl_sim.export.standalone",
    "run": "fl_sim.launcher",
    "strategies": "fl_sim.strategies",
    "sweep": "fl_sim.launcher",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fl_sim' has no attribute {name!r}")
    with heavy_imports():
        module = import_module(_MODULES[name])
        return module if name == "strategies" else getattr(module, name)

"""A network that a user's function or class builds, named `module:function`."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from fl_sim.io.tensors import checksum
from fl_sim.models.layers import CLASSIFIER_NAME
from fl_sim.models.naming import is_own
from fl_sim.utils.code_hashes import code_digest, is_users_own
from fl_sim.utils.errors import InputError
from fl_sim.utils.seeds import digest

Builder = Callable[..., Any]

_in_this_process: dict[str, Builder] = {}


class _Chain(nn.Sequential):
    """A Sequential that runs only its original layers, and not those that a method attaches.

    Its name is in the network's `repr`, so renaming it would change the hashes that runs store.
    """

    length: int

    def forward(self, x: Tensor) -> Tensor:
        for layer in islice(self, self.length):
            x = layer(x)
        return x


def _fix_sequential_length(network: Any) -> None:
    if type(network) is nn.Sequential:
        network.__class__ = _Chain
        cast(_Chain, network).length = len(network)


def register(builder: object) -> str:
    """Return a builder's name, by which this process finds it even if no other can import it."""
    if not (inspect.isfunction(builder) or inspect.isclass(builder)):
        raise InputError(
            "`model` should be a name, or a function or a class that builds a network from the "
            f"number of classes, and not a {type(builder).__name__}: each client needs its own."
        )
    name = f"{builder.__module__}:{builder.__qualname__}"
    _in_this_process[name] = builder
    return name


def is_importable(model: str) -> bool:
    module, _, attribute = model.partition(":")
    return module != "__main__" and attribute.isidentifier() and is_users_own(module)


def add_import_root(root: str) -> None:
    if root and root not in sys.path:
        sys.path.append(root)


def import_root(model: str) -> str:
    """Return the folder from which other processes can import a model, or "" if there is none."""
    if not (is_own(model) and is_importable(model)):
        return ""
    module = model.partition(":")[0]
    file = Path(import_module(module).__file__ or "").absolute()
    depth = module.count(".")
    if file.stem == "__init__":
        depth += 1
    return str(file.parents[depth])


def _find(model: str) -> Builder:
    if model in _in_this_process:
        return _in_this_process[model]
    # Otherwise another party's model.json could call any library's function, with any arguments.
    if not is_importable(model):
        raise InputError(
            f"the model '{model}' is no function at the top of a module of your own, in the "
            "working folder or on Python's path."
        )
    module, _, attribute = model.partition(":")
    try:
        builder: Builder = getattr(import_module(module), attribute)
    except Exception as error:  # a user's module may raise anything
        raise InputError(f"cannot import the model '{model}': {error!r}") from error
    if not is_users_own(getattr(builder, "__module__", None) or ""):
        raise InputError(f"the model '{model}' is a library's. Call it from a function of yours.")
    return builder


def build(model: str, arguments: dict[str, Any], classes: int) -> nn.Module:
    """Call a user's builder, and record the last linear layer of the right size as the head."""
    builder = _find(model)
    try:
        positional = [classes] if inspect.signature(builder).parameters else []
        network = builder(*positional, **arguments)
    except Exception as error:
        raise InputError(f"{model}({classes}) failed: {error!r}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{model} should return an nn.Module, not a {type(network).__name__}.")
    if any(isinstance(tensor, nn.UninitializedParameter) for tensor in network.parameters()):
        raise InputError(f"{model} has lazy layers. Give them their sizes, or run a batch in it.")
    _fix_sequential_length(network)
    heads = [
        name
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == classes
    ]
    if heads:
        setattr(network, CLASSIFIER_NAME, heads[-1])
    return network


def code_hash(model: str, arguments: dict[str, Any], classes: int) -> str:
    """Hash a user's builder, the user's classes in its network, and the network's structure."""
    if not is_own(model):
        return ""
    builder = _find(model)
    network = _build_seeded(model, arguments, classes)
    kinds = {type(layer) for layer in network.modules()}
    own = [kind for kind in kinds if kind.__module__ == "__main__" or is_users_own(kind.__module__)]
    enclosed = inspect.getclosurevars(builder).nonlocals if inspect.isfunction(builder) else {}
    return digest(
        code_digest(_as_class(builder), model),
        sorted(code_digest(kind, f"{kind.__module__}:{kind.__name__}") for kind in own),
        {name: value for name, value in enclosed.items() if isinstance(value, int | float | str)},
        re.sub(r" at 0x\w+", "", repr(network)),
    )


def initial_weights_hash(model: str, arguments: dict[str, Any], classes: int) -> int:
    """Hash a network's initial weights, which its builder may load from a file."""
    first = _build_seeded(model, arguments, classes)
    second = _build_seeded(model, arguments, classes)
    if first is second:
        raise InputError(f"{model} returns the same network each time. It should build a new one.")
    result = _weights_checksum(first)
    if result != _weights_checksum(second):
        raise InputError(
            f"{model} gives other weights each time, so clients would not start alike. "
            "Draw them from PyTorch's own generator, which the run seeds."
        )
    return result


def _weights_checksum(network: nn.Module) -> int:
    tensors = network.state_dict().items()
    return checksum({name: tensor.detach().cpu().double().numpy() for name, tensor in tensors})


def _build_seeded(model: str, arguments: dict[str, Any], classes: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build(model, arguments, classes)


@cache
def _as_class(builder: Builder) -> type:
    """Wrap a function in a class, since `code_digest` hashes classes."""
    if inspect.isclass(builder):
        return builder
    names = {"__module__": builder.__module__, "__qualname__": builder.__qualname__}
    return type(builder.__name__, (), {"build": builder, **names})

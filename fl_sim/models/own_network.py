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
    """A plain one would also run the parts that a method attaches to it."""

    length: int

    def forward(self, x: Tensor) -> Tensor:
        for layer in islice(self, self.length):
            x = layer(x)
        return x


def _keep_to_its_own_layers(network: Any) -> None:
    if type(network) is nn.Sequential:
        network.__class__ = _Chain
        cast(_Chain, network).length = len(network)


def register(builder: object) -> str:
    """Its name. This process finds it by that even if no other could import it."""
    if isinstance(builder, nn.Module) or not (
        inspect.isfunction(builder) or inspect.isclass(builder)
    ):
        raise InputError(
            "`model` should be a name, or a function or a class that builds a network from the "
            f"number of classes, and not a {type(builder).__name__}: each client needs its own."
        )
    _in_this_process[name := f"{builder.__module__}:{builder.__qualname__}"] = builder
    return name


def is_importable(model: str) -> bool:
    module, _, attribute = model.partition(":")
    return module != "__main__" and attribute.isidentifier() and is_users_own(module)


def look_in(root: str) -> None:
    if root and root not in sys.path:
        sys.path.append(root)


def root_of(model: str) -> str:
    """The folder from which other processes can import it."""
    if not (is_own(model) and is_importable(model)):
        return ""
    module = model.partition(":")[0]
    file = Path(import_module(module).__file__ or "").absolute()
    return str(file.parents[module.count(".") + (file.stem == "__init__")])


def _find(model: str) -> Builder:
    if model in _in_this_process:
        return _in_this_process[model]
    # Or another party's model.json could have any library's function called, with its arguments.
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
    builder = _find(model)
    try:
        network = builder(*[classes] * bool(inspect.signature(builder).parameters), **arguments)
    except Exception as error:
        raise InputError(f"{model}({classes}) failed: {error!r}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{model} should return an nn.Module, not a {type(network).__name__}.")
    if any(isinstance(one, nn.UninitializedParameter) for one in network.parameters()):
        raise InputError(f"{model} has lazy layers. Give them their sizes, or run a batch in it.")
    _keep_to_its_own_layers(network)
    linear = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if heads := [name for name in linear if network.get_submodule(name).out_features == classes]:
        setattr(network, CLASSIFIER_NAME, heads[-1])
    return network


def code_of(model: str, arguments: dict[str, Any], classes: int) -> str:
    """A hash of the function, of the user's classes in its network, and of that one's shape."""
    if not is_own(model):
        return ""
    builder, network = _find(model), _seeded(model, arguments, classes)
    kinds = {type(layer) for layer in network.modules()}
    own = [kind for kind in kinds if kind.__module__ == "__main__" or is_users_own(kind.__module__)]
    enclosed = inspect.getclosurevars(builder).nonlocals if inspect.isfunction(builder) else {}
    return digest(
        code_digest(_as_class(builder), model),
        sorted(code_digest(kind, f"{kind.__module__}:{kind.__name__}") for kind in own),
        {name: one for name, one in enclosed.items() if isinstance(one, int | float | str)},
        re.sub(r" at 0x\w+", "", repr(network)),
    )


def start_of(model: str, arguments: dict[str, Any], classes: int) -> int:
    """A hash of its first weights, which it may load from a file."""
    first, second = (_seeded(model, arguments, classes) for _ in range(2))
    if first is second:
        raise InputError(f"{model} returns the same network each time. It should build a new one.")
    sums = {
        checksum({name: t.detach().cpu().double().numpy() for name, t in one.state_dict().items()})
        for one in (first, second)
    }
    if len(sums) > 1:
        raise InputError(
            f"{model} gives other weights each time, so clients would not start alike. "
            "Draw them from PyTorch's own generator, which the run seeds."
        )
    return sums.pop()


def _seeded(model: str, arguments: dict[str, Any], classes: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build(model, arguments, classes)


@cache
def _as_class(builder: Builder) -> type:
    if inspect.isclass(builder):
        return builder
    names = {"__module__": builder.__module__, "__qualname__": builder.__qualname__}
    return type(builder.__name__, (), {"build": builder, **names})

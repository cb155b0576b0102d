"""From the settings `method` and `method-args` to a method."""

import dataclasses
import sys
from importlib import import_module
from pathlib import Path

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fl_sim.basics.code_digests import code_digest, loaded_code_digest
from fl_sim.basics.errors import InputError, suggestion
from fl_sim.config import Settings, dashed, describe_invalid
from fl_sim.methods.a2xp import A2XP
from fl_sim.methods.apfl import APFL
from fl_sim.methods.base import Method
from fl_sim.methods.ditto import Ditto
from fl_sim.methods.fedavg import FedAvg
from fl_sim.methods.fedavg_ft import FedAvgFineTuned
from fl_sim.methods.fedbabu import FedBABU
from fl_sim.methods.fedbn import FedBN
from fl_sim.methods.fedperfix import FedPerfix
from fl_sim.methods.fedperfix_free_prefix import FedPerfixFreePrefix
from fl_sim.methods.fedperfix_prefix_only import FedPerfixPrefixOnly
from fl_sim.methods.fedrep import FedRep
from fl_sim.methods.linear_probe import LinearProbe
from fl_sim.methods.local import Local
from fl_sim.methods.meta_prompt import MetaPrompt
from fl_sim.methods.partial import Partial
from fl_sim.methods.per_fedavg import PerFedAvg
from fl_sim.methods.vanilla_attention import VanillaAttention

METHODS: dict[str, type[Method]] = {
    "fedperfix": FedPerfix,
    "fedperfix-prefix-only": FedPerfixPrefixOnly,
    "fedperfix-free-prefix": FedPerfixFreePrefix,
    "fedavg": FedAvg,
    "fedavg-ft": FedAvgFineTuned,
    "local": Local,
    "apfl": APFL,
    "ditto": Ditto,
    "per-fedavg": PerFedAvg,
    "fedbn": FedBN,
    "fedrep": FedRep,
    "fedbabu": FedBABU,
    "vanilla-attention": VanillaAttention,
    "partial": Partial,
    "a2xp": A2XP,
    "linear-probe": LinearProbe,
    "meta-prompt": MetaPrompt,
}


def method_class(name: str, root: str = "") -> type[Method]:
    """A user's module is looked for on Python's path, and then in `root`."""
    if name in METHODS:
        return METHODS[name]
    module, colon, attribute = name.partition(":")
    if not colon:
        raise InputError(f"unknown method '{name}'. {suggestion(name, METHODS)}")
    if root and root not in sys.path:
        sys.path.append(root)
    try:
        found = getattr(import_module(module), attribute)
    except Exception as error:  # a user's module may raise anything
        raise InputError(
            f"cannot import the method '{name}': {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"the method '{name}' is not a subclass of fl_sim.Method.")
    return found


def method_root(name: str) -> str:
    """The folder from which other processes can import a user's method."""
    if name in METHODS:
        return ""
    module = name.partition(":")[0]
    file = Path(getattr(sys.modules[module], "__file__", None) or "main").absolute()
    return str(file.parents[module.count(".") + (file.stem == "__init__")])


def method_code(name: str, root: str = "", as_loaded: bool = False) -> str:
    """A hash of a user's method. A built-in one has none."""
    read = loaded_code_digest if as_loaded else code_digest
    return "" if name in METHODS else read(method_class(name, root))


def create_method(settings: Settings, root: str = "") -> Method:
    kind = method_class(settings.method, root)
    known = [field.name for field in dataclasses.fields(kind)]
    for name in settings.method_args:
        if name not in known:
            hint = suggestion(dashed(name), map(dashed, known))
            raise InputError(
                f"the method {settings.method} has no argument '{dashed(name)}'. {hint}"
            )
    try:
        return TypeAdapter(kind).validate_python(settings.method_args)
    except ValidationError as error:
        raise InputError(f"method-args of {settings.method}: {describe_invalid(error)}") from error
    except PydanticUserError as error:
        raise InputError(
            f"the fields of {settings.method} must be numbers, text or lists: {error}"
        ) from error


def with_all_arguments(settings: Settings) -> Settings:
    """A built-in method's defaults spelt out, so that a run records the values that it used."""
    arguments = dataclasses.asdict(create_method(settings))
    spelt = {
        k: list(v) if isinstance(v, tuple) else v for k, v in arguments.items() if v is not None
    }
    return (
        settings.model_copy(update={"method_args": spelt})
        if settings.method in METHODS
        else settings
    )

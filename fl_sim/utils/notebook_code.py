"""Describing code that has no file, as a notebook's has none, from the objects in memory."""

import dis
import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

_Named = tuple[str, Any]
_HOOKS = ("__post_init__", "__call__")


def instructions(code: CodeType) -> list[object]:
    return [
        instructions(one.argval) if inspect.iscode(one.argval) else _shown(one)
        for one in dis.get_instructions(code)
    ]


def reached_from(classes: Sequence[type]) -> Iterator[str]:
    """Yield a line for each function and value that these dataclasses of one module reach.

    An object that cannot be looked into is described by its `repr`. If that holds an address, it
    differs in another process, and so no run is reused in doubt.
    """
    module = classes[0].__module__
    waiting: list[_Named] = [
        (name, value)
        for kind in classes
        for name, value in vars(kind).items()
        if name in _HOOKS or not name.startswith(("__", "_abc_"))
    ]
    opened: dict[int, object] = {id(kind): kind for kind in classes}
    for name, value in waiting:
        is_function = inspect.isfunction(value) and value.__module__ == module
        if is_function:
            yield f"{name}: {instructions(value.__code__)}"
        parts = _parts_of_function(name, value) if is_function else _parts(name, value, module)
        if parts is None:
            yield from _described(name, value)
        elif id(value) not in opened:
            opened[id(value)] = value
            waiting += parts


def _parts_of_function(name: str, function: FunctionType) -> list[_Named]:
    used = sorted(_names_in(function.__code__) & function.__globals__.keys())
    parts: list[_Named] = [(one, function.__globals__[one]) for one in used]
    parts += [(f"{name} default {at}", one) for at, one in enumerate(function.__defaults__ or ())]
    parts += [(f"{name} {key}", one) for key, one in (function.__kwdefaults__ or {}).items()]
    enclosed = inspect.getclosurevars(function).nonlocals
    return parts + [(f"{name} {key}", one) for key, one in enclosed.items()]


def _names_in(code: CodeType) -> set[str]:
    """List the globals that it reads, in its lambdas and comprehensions too."""
    read = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
    return read.union(*(_names_in(one) for one in code.co_consts if inspect.iscode(one)))


def _parts(name: str, value: Any, module: str) -> list[_Named] | None:
    """Open a container, a wrapper, or a class or an object of the module. Others give None."""
    if isinstance(value, staticmethod | classmethod):
        return [(name, value.__func__)]
    if isinstance(value, property):
        return [(name, value.fget)]
    if isinstance(value, partial):
        return [(name, (value.func, value.args, value.keywords))]
    if isinstance(value, Mapping):
        return [(f"{name}[{key!r}]", one) for key, one in value.items()]
    if isinstance(value, list | tuple):
        return [(f"{name}[{at}]", one) for at, one in enumerate(value)]
    if isinstance(value, type) and value.__module__ == module:
        own = [(f"{name}.{key}", one) for key, one in vars(value).items() if _is_code(key, one)]
        return [*own, (f"{name} bases", value.__bases__)]
    if type(value).__module__ == module:
        state = value.__getstate__()
        return [(f"{name} type", type(value)), (name, state)]
    if inspect.ismethod(value):
        return [(name, value.__func__), (f"{name} self", value.__self__)]
    if getattr(value, "__module__", "") == module and hasattr(value, "__wrapped__"):
        return [(name, value.__wrapped__)]
    return None


def _is_code(key: str, value: object) -> bool:
    return inspect.isfunction(value) or not key.startswith(("__", "_abc_"))


def _described(name: str, value: Any) -> Iterator[str]:
    if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
        if name != value.__name__ and not inspect.ismodule(value):  # as in ACTIVATION = nn.GELU
            yield f"{name} is {value.__name__}"
    elif isinstance(value, set | frozenset):
        yield f"{name} = {sorted(map(repr, value))}"
    elif hasattr(value, "state_dict"):
        yield f"{name} = {value!r} {[_hashed(one) for one in value.state_dict().values()]}"
    elif hasattr(value, "tolist"):  # an array's `repr` leaves most of it out
        yield f"{name} = {_hashed(value)}"
    else:
        yield f"{name} = {value!r}"


def _hashed(array: Any) -> str:
    values = array.tolist() if hasattr(array, "tolist") else array
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _shown(instruction: dis.Instruction) -> str:
    value = instruction.argval  # a set's order differs between processes
    return f"{instruction.opname} {sorted(map(repr, value)) if type(value) is frozenset else value}"

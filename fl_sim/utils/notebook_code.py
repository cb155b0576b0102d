"""Describing a notebook's code, which has no file, from the objects in memory."""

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
    """List a function's bytecode, and that of the functions inside it."""
    return [
        instructions(item.argval) if inspect.iscode(item.argval) else _format_instruction(item)
        for item in dis.get_instructions(code)
    ]


def reached_from(classes: Sequence[type]) -> Iterator[str]:
    """Yield a line for each function and value that these dataclasses of one module reach.

    An opaque object is described by its `repr`. If that holds an address, it differs in another
    process, so a run is never reused when in doubt.
    """
    module = classes[0].__module__
    waiting: list[_Named] = [
        (name, value)
        for cls in classes
        for name, value in vars(cls).items()
        if name in _HOOKS or not name.startswith(("__", "_abc_"))
    ]
    opened: dict[int, object] = {id(cls): cls for cls in classes}
    for name, value in waiting:
        is_function = inspect.isfunction(value) and value.__module__ == module
        if is_function:
            yield f"{name}: {instructions(value.__code__)}"
        parts = _parts_of_function(name, value) if is_function else _parts(name, value, module)
        if parts is None:
            yield from _describe(name, value)
        elif id(value) not in opened:
            opened[id(value)] = value
            waiting += parts


def _parts_of_function(name: str, function: FunctionType) -> list[_Named]:
    used = sorted(_names_in(function.__code__) & function.__globals__.keys())
    parts: list[_Named] = [(item, function.__globals__[item]) for item in used]
    parts += [
        (f"{name} default {index}", item) for index, item in enumerate(function.__defaults__ or ())
    ]
    parts += [(f"{name} {key}", item) for key, item in (function.__kwdefaults__ or {}).items()]
    enclosed = inspect.getclosurevars(function).nonlocals
    return parts + [(f"{name} {key}", item) for key, item in enclosed.items()]


def _names_in(code: CodeType) -> set[str]:
    """List the globals that the code reads, in its lambdas and comprehensions too."""
    read = {item.argval for item in dis.get_instructions(code) if item.opname == "LOAD_GLOBAL"}
    return read.union(*(_names_in(item) for item in code.co_consts if inspect.iscode(item)))


def _parts(name: str, value: Any, module: str) -> list[_Named] | None:
    """List the parts of a container, a wrapper, or the module's class or object, or else None."""
    if isinstance(value, staticmethod | classmethod):
        return [(name, value.__func__)]
    if isinstance(value, property):
        return [(name, value.fget)]
    if isinstance(value, partial):
        return [(name, (value.func, value.args, value.keywords))]
    if isinstance(value, Mapping):
        return [(f"{name}[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, type) and value.__module__ == module:
        own = [(f"{name}.{key}", item) for key, item in vars(value).items() if _is_code(key, item)]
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


def _describe(name: str, value: Any) -> Iterator[str]:
    if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
        if name != value.__name__ and not inspect.ismodule(value):  # as in ACTIVATION = nn.GELU
            yield f"{name} is {value.__name__}"
    elif isinstance(value, set | frozenset):
        yield f"{name} = {sorted(map(repr, value))}"
    elif hasattr(value, "state_dict"):
        yield f"{name} = {value!r} {[_hash_array(item) for item in value.state_dict().values()]}"
    elif hasattr(value, "tolist"):  # an array's `repr` leaves most of it out
        yield f"{name} = {_hash_array(value)}"
    else:
        yield f"{name} = {value!r}"


def _hash_array(array: Any) -> str:
    values = array.tolist() if hasattr(array, "tolist") else array
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _format_instruction(instruction: dis.Instruction) -> str:
    value = instruction.argval
    if type(value) is frozenset:  # a set's order differs between processes
        value = sorted(map(repr, value))
    return f"{instruction.opname} {value}"

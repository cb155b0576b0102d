"""A hash of a user's class, and of all the user's code that it reaches.

Comments, docstrings and layout do not count, and nor does the rest of its file: a script may hold
both a method and the call that runs it for more rounds.
"""

import ast
import inspect
import site
import symtable
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path

from fl_sim.utils.errors import InputError
from fl_sim.utils.notebook_code import instructions, reached_from
from fl_sim.utils.seeds import digest

_EVERYTHING = "*"
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Reference = tuple[str, str]
"""A module, and a name in it."""

_loaded: dict[tuple[type, str], tuple[str, list[str]]] = {}
"""The hash and the bytecode that each class had when it was read, by class and name."""


def code_digest(cls: type, name: str) -> str:
    """Hash the class that `name` (module:Class) refers to, from its files as they are now."""
    current = digest(sorted(_reachable_code(cls, name)))
    bytecode = list(_bytecode_of(cls))
    if _file_of(cls.__module__) is None:
        others = _other_notebook_objects(cls)
        if others:
            current += f"-{digest(others)}"
            bytecode += others
    first, first_bytecode = _loaded.get((cls, name), (current, bytecode))
    if current != first and bytecode == first_bytecode:  # a notebook may patch a class in place
        raise InputError(
            f"{name} has changed since this process imported it, so the old code would run.\n"
            "Reload its module, or restart Python."
        )
    _loaded[cls, name] = current, bytecode
    return current


def may_be_same_code(stored: str, current: str) -> bool:
    """Compare two hashes, ignoring a notebook's other objects, which a run may itself change.

    An empty `stored` matches anything, since release 0.1.0 stored no hash.
    """
    return stored.partition("-")[0] in ("", current.partition("-")[0])


def loaded_code_digest(cls: type, name: str) -> str:
    """Return the hash as this process first read it. Edits do not affect an imported class."""
    return _loaded[cls, name][0] if (cls, name) in _loaded else code_digest(cls, name)


def import_root(name: str) -> str:
    """Return the folder from which other processes can import `module:name`, once this one has."""
    module = name.partition(":")[0]
    file = Path(getattr(sys.modules[module], "__file__", None) or "main").absolute()
    depth = module.count(".")
    if file.stem == "__init__":
        depth += 1
    return str(file.parents[depth])


def _reachable_code(cls: type, given: str) -> Iterator[str]:
    """Yield the source of each top-level statement that the class depends on."""
    package = cls.__module__.partition(".")[0]
    waiting = [(base.__module__, base.__qualname__.partition(".")[0]) for base in cls.__mro__]
    waiting.append((given.partition(":")[0], given.partition(":")[2]))  # a function may make it
    if _file_of(cls.__module__) is None:  # typed into a notebook
        for base in (base for base in cls.__mro__ if base.__module__ == cls.__module__):
            yield from _bytecode_of(base)
    seen: set[_Reference] = set()
    modules: dict[str, list[ast.stmt]] = {}
    reached: set[ast.stmt] = set()
    while waiting:
        module, name = reference = waiting.pop()
        if reference in seen:
            continue
        seen.add(reference)
        if module not in modules:
            modules[module] = _statements(module, package)
        for statement in modules[module]:
            bound = _bound_by(statement)
            if name == _EVERYTHING or name in bound or _EVERYTHING in bound:
                reached.add(statement)
                waiting += _references(statement, module)
    yield from map(ast.unparse, reached)


def _file_of(module: str) -> Path | None:
    """Return a module's source file, or None if it has none, as in a notebook."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if module not in sys.modules and ("." not in module or _file_of(module.rpartition(".")[0])):
        with suppress(ImportError, ValueError, AttributeError):  # imported inside a function
            file = getattr(find_spec(module), "origin", None)
    return Path(file) if file and file.endswith(".py") and Path(file).is_file() else None


def is_users_own(module: str) -> bool:
    """Say whether a module belongs to neither a library nor this package, without importing it."""
    top = module.partition(".")[0]
    if top == "fl_sim":
        return False
    file = _file_of(top)
    return file is not None and not _is_installed(file)


def _is_installed(file: Path) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(map(file.is_relative_to, libraries))


def _statements(module: str, package: str) -> list[ast.stmt]:
    """Return a module's statements without docstrings or its main block, or [] for a library.

    A library is anything that is installed, apart from the class's own package.
    """
    top = module.partition(".")[0]
    if top == "fl_sim":
        return []
    file = _file_of(module)
    if file is None or (top != package and _is_installed(file)):
        return []
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # edited since it was imported, which is a change too
        return []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | _Definition):
            node.body = [statement for statement in node.body if not _is_docstring(statement)] or [
                ast.Pass()
            ]
    return [
        part
        for statement in tree.body
        if not _is_main_block(statement)
        for part in _split_imports(statement)
    ]


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _split_imports(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.ImportFrom):
        return [
            ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names
        ]
    return [statement]


def _bound_by(node: ast.AST) -> set[str]:
    """Return the module-level names that a statement defines or changes."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.alias():
            return {node.asname or node.name.partition(".")[0]}
        case ast.Name(ctx=ast.Store()):
            return {node.id}
        case (
            ast.Attribute(value=owner, ctx=ast.Store())
            | ast.Subscript(value=owner, ctx=ast.Store())
            | ast.Call(func=ast.Attribute(value=owner, attr="update" | "append" | "extend" | "add"))
        ):
            return {ast.unparse(owner).partition(".")[0].partition("[")[0]}
    return {name for child in ast.iter_child_nodes(node) for name in _bound_by(child)}


def _references(statement: ast.stmt, module: str) -> Iterator[_Reference]:
    """Yield the global names that a statement reads, and everything that it imports."""
    scopes = [symtable.symtable(ast.unparse(statement), module, "exec")]
    for scope in scopes:
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            if symbol.is_global() and symbol.is_referenced():
                yield module, symbol.get_name()
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from ((alias.name, _EVERYTHING) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            file = _file_of(module)
            is_package = file is not None and file.stem == "__init__"
            anchor = module if is_package else module.rpartition(".")[0]
            with suppress(ImportError):
                origin = resolve_name("." * node.level + (node.module or ""), anchor)
                for alias in node.names:
                    yield origin, alias.name
                    yield f"{origin}.{alias.name}", _EVERYTHING


def _bytecode_of(cls: type) -> Iterator[str]:
    """Describe a class's methods, the module's functions they call, and the constants they read."""
    module = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    named = [item for item in vars(cls).items() if not item[0].startswith("__")]
    seen: set[str] = set()
    for name, value in named:
        if isinstance(value, int | float | str):
            yield f"{name} = {value!r}"
        elif inspect.isfunction(value) and value.__module__ == cls.__module__:
            yield f"{name}: {instructions(value.__code__)}"
            used = set(value.__code__.co_names) & module.keys() - seen
            seen |= used
            named += [(one, module[one]) for one in used]


def _other_notebook_objects(cls: type) -> list[str]:
    """Describe whatever else a notebook's class reaches.

    If there is nothing, its hash is the same as in release 0.2.0.
    """
    bases = [base for base in cls.__mro__ if base.__module__ == cls.__module__]
    known = {line for base in bases for line in _bytecode_of(base)}
    return sorted(set(reached_from(bases)) - known)

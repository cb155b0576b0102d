"""A guard against importing code from a kit, since the operator chooses a kit's files."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


class _KitGuard:
    """A module finder that works as Python's PathFinder does, but refuses modules in a kit."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
        if spec.origin:
            folders.append(Path(spec.origin).parent)
        if any(map(_is_in_a_kit, folders)):
            raise ImportError(
                f"{name} is inside a kit, and a site imports nothing from there. If it is your "
                "own, move it out"
            )
        return spec


def refuse_imports_from_kits() -> None:
    """Guard every later import of this process, whichever module makes it."""
    if not any(isinstance(finder, _KitGuard) for finder in sys.meta_path):
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _KitGuard())


@cache
def _is_in_a_kit(folder: Path) -> bool:
    resolved = folder.resolve()
    if resolved.is_relative_to(Path(sys.prefix).resolve()):  # the site's own installation
        return False
    above = [folder, *folder.absolute().parents, *resolved.parents, resolved]
    return any(
        (path / "kit.json").is_file() and (path / "authority.crt").is_file() for path in above
    )

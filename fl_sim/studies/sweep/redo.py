"""Running a sweep's cell again, in a folder beside its old results until the new ones exist."""

import shutil
from pathlib import Path

from fl_sim.io.files import writing
from fl_sim.io.locks import exclusive

_NEW, _OLD = ".new", ".old"


def new_folder(folder: Path) -> Path:
    return folder.with_name(folder.name + _NEW)


def is_being_replaced(folder: Path) -> bool:
    """Say whether `replace_results` was interrupted after it had moved the old results away."""
    return new_folder(folder).exists() and not folder.exists()


def discard_attempt(folder: Path) -> None:
    """Remove an unfinished attempt, whose code or settings have changed again."""
    with exclusive(new_folder(folder)), writing(new_folder(folder)):
        shutil.rmtree(new_folder(folder))


def replace_results(folder: Path) -> None:
    old = folder.with_name(folder.name + _OLD)
    with writing(folder):
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        new_folder(folder).rename(folder)
    shutil.rmtree(old, ignore_errors=True)

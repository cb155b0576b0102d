"""Running a sweep's cell again, in a folder beside its old results until the new ones exist."""

import shutil
from pathlib import Path

from fl_sim.io.files import writing
from fl_sim.io.locks import exclusive

_NEW, _OLD = ".new", ".old"
_OUTDATED = "outdated"


def new_folder(folder: Path) -> Path:
    return folder.with_name(folder.name + _NEW)


def is_being_replaced(folder: Path) -> bool:
    """Say whether `replace_results` was interrupted after it had moved the old results away."""
    return new_folder(folder).exists() and not folder.exists()


def is_outdated(folder: Path) -> bool:
    """Say whether a cell holds results that `--redo` has set out to replace."""
    return (folder / _OUTDATED).exists()


def mark_outdated(folder: Path, outdated: bool) -> None:
    """Set the mark, which goes with the old results, or clear it after an edit was undone."""
    if not folder.exists() or is_outdated(folder) == outdated:
        return
    with writing(folder):
        if outdated:
            (folder / _OUTDATED).touch()
        else:
            (folder / _OUTDATED).unlink()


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

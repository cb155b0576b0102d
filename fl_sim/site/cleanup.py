"""What `fl-sim clean` can remove: decoded images, and the state of a site's old runs."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fl_sim.data.cache import ImageCache
from fl_sim.io.files import writing
from fl_sim.io.locks import is_held
from fl_sim.site.history import past_runs
from fl_sim.site.ipc import IpcDirectory
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError, MachineError


@dataclass(frozen=True)
class Leftover:
    """A folder that can be removed."""

    path: Path
    description: str
    run: str = ""
    """The id of the run whose state the folder holds. It is empty for cached images."""

    @property
    def size(self) -> int:
        return sum(file.lstat().st_size for file in self.path.rglob("*") if file.is_file())

    def remove(self) -> None:
        with writing(self.path):
            shutil.rmtree(self.path)


def cached_images(cache: Path) -> list[Leftover]:
    """Find cached images by their files, since `cache-dir` may hold a user's own images/ too."""
    found = []
    for pixels in sorted(cache.glob("images/*/*/pixels.u8")):
        description = "decoded images, incomplete"
        with suppress(MachineError):
            count, height, width, _ = ImageCache(pixels.parent).shape
            description = f"{count:,} decoded images of {height} × {width}"
        found.append(Leftover(pixels.parent, description))
    copies = {file.parent for file in cache.glob(f"datasets/*/0-{'[0-9a-f]' * 8}*.png")}
    return found + [Leftover(folder, "a copy of a Python Dataset") for folder in sorted(copies)]


def old_runs(state: SiteState) -> list[Leftover]:
    """List a site's runs, except the latest, which may resume, and the latest finished one."""
    activity = IpcDirectory(state).last_activity() if is_held(state.path) else None
    if activity and not activity.ends_run:
        raise InputError("this site is taking part in a run. Clean it when that has ended.")
    runs = [run for run in past_runs(state) if state.run(run.id).is_dir()]
    finished = [run for run in runs if run.finished and run.has_model]
    kept = runs[-1:] + finished[-1:]
    leftovers = []
    for run in runs:
        if run in kept:
            continue
        if run.finished:
            description = "a finished run's model and predictions"
        else:
            description = "an unfinished run's state, which resuming needs"
        leftovers.append(Leftover(state.run(run.id), description, run.id))
    return leftovers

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
    path: Path
    what: str
    run: str = ""
    """The id of the run whose state it is, if it is one's."""

    @property
    def size(self) -> int:
        return sum(file.lstat().st_size for file in self.path.rglob("*") if file.is_file())

    def remove(self) -> None:
        with writing(self.path):
            shutil.rmtree(self.path)


def cached_images(cache: Path) -> list[Leftover]:
    """Known by what they hold, since `cache-dir` may be a folder with a user's own images/."""
    found = []
    for pixels in sorted(cache.glob("images/*/*/pixels.u8")):
        what = "decoded images, incomplete"
        with suppress(MachineError):
            count, height, width, _ = ImageCache(pixels.parent).shape
            what = f"{count:,} decoded images of {height} × {width}"
        found.append(Leftover(pixels.parent, what))
    copies = {file.parent for file in cache.glob(f"datasets/*/0-{'[0-9a-f]' * 8}*.png")}
    return found + [Leftover(folder, "a copy of a Python Dataset") for folder in sorted(copies)]


def old_runs(state: SiteState) -> list[Leftover]:
    """All but the latest, which may yet resume, and the latest that finished."""
    work = IpcDirectory(state).work() if is_held(state.path) else None
    if work and not work.ends_run:
        raise InputError("this site is taking part in a run. Clean it when that has ended.")
    runs = [run for run in past_runs(state) if state.run(run.id).is_dir()]
    kept = [*runs[-1:], *[run for run in runs if run.finished and run.has_model][-1:]]
    return [
        Leftover(
            state.run(run.id),
            "a finished run's model and predictions"
            if run.finished
            else "an unfinished run's state, which resuming needs",
            run.id,
        )
        for run in runs
        if run not in kept
    ]

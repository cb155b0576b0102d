"""How the time to find a manifest's ids grows with their number. The files are empty."""

import tempfile
import time
from pathlib import Path

from fl_sim.data.sources.manifests import manifest_entries
from fl_sim.settings.fields import validate
from fl_sim.tasks.single_label import SingleLabel

_IN_A_FOLDER = 5000


def seconds_to_find(count: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for number in range(count):
            folder = root / f"images_{number // _IN_A_FOLDER}"
            folder.mkdir(exist_ok=True)
            (folder / f"{number:08}.png").touch()
        rows = "".join(f"{number:08},{number % 2}\n" for number in range(count))
        (root / "labels.csv").write_text(f"path,label\n{rows}")
        start = time.process_time()
        manifest_entries(root / "labels.csv", validate({}), SingleLabel())
        return time.process_time() - start


if __name__ == "__main__":
    for ids in (20_000, 200_000):
        print(f"{ids:,} ids: {seconds_to_find(ids):.1f} s of processor time")

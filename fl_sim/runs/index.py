"""This machine's notes of where exported models came from, since an export names no folder."""

import os
from contextlib import suppress
from pathlib import Path

from fl_sim.io.files import read_json, write_json
from fl_sim.site.provenance import user_folder
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.names import file_name


def remember_run(run_id: str, folder: Path) -> None:
    """Note a run folder, or a site's state, that holds a run. A service may have nowhere to."""
    folders = dict.fromkeys([*map(str, remembered_folders(run_id)), os.path.abspath(folder)])
    with suppress(MachineError):
        write_json(_file(run_id), list(folders))


def remembered_folders(run_id: str) -> list[Path]:
    with suppress(InputError):
        return [Path(folder) for folder in read_json(_file(run_id))]
    return []


def _file(run_id: str) -> Path:
    return user_folder() / "runs" / f"{file_name(run_id)}.json"

"""The operator's commands that use a server, recorded as files in the server's kit."""

import os
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from fl_sim.deployment.kits import ServerKit
from fl_sim.io.files import read_json, write_json, writing
from fl_sim.utils.errors import InputError, RunError, StopRequest

_REMEMBERED_SECONDS = 24 * 3600  # a site that was away must still learn of a stop
_STOP_SECONDS = 120


def _this_process() -> dict[str, Any]:
    return {"pid": os.getpid(), "started": psutil.Process().create_time()}


def _is_alive(record: dict[str, Any]) -> bool:
    """Say whether a recorded process is running. Its start time guards against a reused pid."""
    with suppress(psutil.Error):
        process = psutil.Process(record["pid"])
        is_same = abs(process.create_time() - record["started"]) < 60  # clocks are adjusted
        return bool(is_same and process.status() != "zombie")
    return False


@dataclass(frozen=True)
class Launch:
    """One command of the operator's on real sites: a run, or a whole sweep."""

    kit: ServerKit
    name: str

    @classmethod
    def begin(cls, kit: ServerKit) -> Self:
        """Record this process as a new launch, and delete the files of old ones."""
        for file in kit.launches_folder.glob("*.*"):
            with suppress(OSError):
                is_old = time.time() - file.stat().st_mtime > _REMEMBERED_SECONDS
                if is_old and not cls(kit, file.stem).record():
                    file.unlink()
        launch = cls(kit, uuid.uuid4().hex)
        write_json(launch._file(".json"), _this_process())
        return launch

    def record_run(self, folder: Path, run_id: str) -> None:
        write_json(self._file(".json"), _this_process() | {"run": run_id})
        write_json(self.kit.runs_folder / f"{run_id}.json", {"folder": str(folder)})

    def record(self) -> dict[str, Any]:
        """Return the launch's process and run, or {} once it has ended."""
        with suppress(InputError):
            record: dict[str, Any] = read_json(self._file(".json"))
            if _is_alive(record):
                return record
        return {}

    def raise_if_stopped(self) -> None:
        if self._file(".stop").exists():
            raise StopRequest

    def stop(self) -> None:
        """Ask the launch to stop, and wait until its process has ended."""
        with writing(self._file(".stop")):
            self._file(".stop").touch()
        deadline = time.monotonic() + _STOP_SECONDS
        while record := self.record():
            if time.monotonic() > deadline:
                raise RunError(
                    f"the sites have been told to stop, but the process {record['pid']} has not "
                    f"ended within {_STOP_SECONDS} s. Killing it loses no committed round."
                )
            time.sleep(0.1)

    def end(self) -> None:
        self._file(".json").unlink(missing_ok=True)

    def _file(self, suffix: str) -> Path:
        return self.kit.launches_folder / (self.name + suffix)


def running(kit: ServerKit) -> list[Launch]:
    found = [Launch(kit, file.stem) for file in sorted(kit.launches_folder.glob("*.json"))]
    return [launch for launch in found if launch.record()]


def launch_states(kit: ServerKit) -> dict[str, str]:
    """Map each launch to "running" or "stopped". Those that ended otherwise are left out."""
    alive = {launch.name: "running" for launch in running(kit)}
    return alive | {file.stem: "stopped" for file in kit.launches_folder.glob("*.stop")}

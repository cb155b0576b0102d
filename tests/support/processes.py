"""Starting the product's programs, and finding every process that they started."""

import contextlib
import os
import subprocess
import time
import uuid
from pathlib import Path

import psutil
from samples import ROOT

from fl_sim.engines.processes import free_port, quiet_environment

MARK = "FL_SIM_TEST_MARK"


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Programs:
    """Descendants inherit a mark in their environment, however they detach."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.mark = uuid.uuid4().hex
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        # Ray overwrites a worker's environment with its title unless told not to.
        self.environment = os.environ | {
            MARK: self.mark,
            "SPT_NOENV": "1",
            "PYTHONPATH": os.pathsep.join(
                [str(ROOT / "tests/support"), *map(os.path.abspath, inherited)]
            ),
        }

    def start(self, words, name=None, **options):
        log = self.folder / f"{name or uuid.uuid4().hex}.log"
        with log.open("w") as file:
            options = {
                "env": self.environment,
                "stdout": file,
                "stderr": file,
                "stdin": subprocess.DEVNULL,
            } | options
            process = subprocess.Popen([str(word) for word in words], **options)
        process.log = log
        return process

    def finish(self, words, status=0, **options):
        process = self.start(words, **options)
        assert process.wait(600) == status, process.log.read_text()
        return process.log.read_text()

    def flower_environment(self, home):
        """For plain `flwr run`, whose daemon must be this test's own."""
        extra = {key: self.environment[key] for key in (MARK, "SPT_NOENV")}
        return (
            quiet_environment(Path(home))
            | extra
            | {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port())}
        )

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark and process.status() != "zombie":
                    found.append(process)
        return found

    def stop(self):
        while running := self.alive():
            for process in running:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(running, timeout=0.2)

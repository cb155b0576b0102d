"""Runs a command, and kills all that descends from it once the process that asked is gone.

Flower's and Ray's programs detach from their parents. A launcher that is killed outright cannot
clean up after them, so this small process does: `python guardian.py SCRATCH GRACE COMMAND...`.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def guard(scratch: str, grace: float, command: list[str]) -> int:
    if sys.platform == "linux":  # orphans come back to this process, and stay its descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    parent = os.getppid()
    family: set[psutil.Process] = set()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while child.poll() is None and os.getppid() == parent:
            if select.select([sys.stdin], [], [], 0.25)[0]:
                break
            if sys.platform != "linux":
                family.update(psutil.Process().children(recursive=True))
        return child.returncode or 0
    finally:
        if grace:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace)
        _kill(family)
        shutil.rmtree(scratch, ignore_errors=True)


def _kill(family: set[psutil.Process]) -> None:
    deadline = time.monotonic() + 20
    while (
        family := family | set(psutil.Process().children(recursive=True))
    ) and time.monotonic() < deadline:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        family = set(psutil.wait_procs(family, timeout=0.05)[1])


if __name__ == "__main__":
    sys.exit(guard(sys.argv[1], float(sys.argv[2]), sys.argv[3:]))

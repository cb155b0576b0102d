"""A process that runs a command, and kills all its descendants once the caller is gone.

Flower's and Ray's programs detach from their parents. A launcher that is killed outright cannot
clean up after them, so this small process does: `python reaper.py SCRATCH GRACE COMMAND...`.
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


def run_and_reap(scratch: str, grace: float, command: list[str]) -> int:
    """Run the command until it ends, the parent dies, or stdin becomes readable.

    Then give it `grace` seconds to exit, kill what is left, and delete the folder `scratch`.
    """
    if sys.platform == "linux":  # orphans come back to this process, and stay its descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    parent = os.getppid()
    descendants: set[psutil.Process] = set()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while child.poll() is None and os.getppid() == parent:
            if select.select([sys.stdin], [], [], 0.25)[0]:
                break
            if sys.platform != "linux":
                descendants.update(psutil.Process().children(recursive=True))
        return child.returncode or 0
    finally:
        if grace:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace)
        _kill(descendants)
        shutil.rmtree(scratch, ignore_errors=True)


def _kill(descendants: set[psutil.Process]) -> None:
    deadline = time.monotonic() + 20
    while True:
        descendants = descendants | set(psutil.Process().children(recursive=True))
        if not descendants or time.monotonic() >= deadline:
            return
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        _, alive = psutil.wait_procs(descendants, timeout=0.05)
        descendants = set(alive)


if __name__ == "__main__":
    sys.exit(run_and_reap(sys.argv[1], float(sys.argv[2]), sys.argv[3:]))

"""Running Flower's programs in a private home, without telemetry, and never as orphans."""

import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fl_sim.engines import reaper
from fl_sim.utils.errors import EngineError, RunError

_MAX_TEMP_PATH_LENGTH = 20  # Ray's sockets lie deep inside, and a socket's path may have 107 bytes
_START_SECONDS = 180

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def quiet_environment(home: Path) -> dict[str, str]:
    """Return an environment with `home` as its home, and the user's caches and packages."""
    # Without this file in its home, Ray asks the cloud metadata addresses who hosts it.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    defaults = {
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "XDG_STATE_HOME": str(Path.home() / ".local" / "state"),
        "PYTHONUSERBASE": site.getuserbase(),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
    }
    expanded = {
        key: os.path.expanduser(value)
        for key, value in os.environ.items()
        if value.startswith("~/")
    }
    no_proxy = _no_proxy()
    return {
        **defaults,
        **os.environ,
        **expanded,
        **QUIET,
        "HOME": str(home),
        "FLWR_HOME": str(home / "flwr"),
        "RAY_TMPDIR": str(home),
        "PATH": _program_path(),
        "PYTHONPATH": _python_path(),
        "PYTHONUNBUFFERED": "1",
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }


def _program_path() -> str:
    user_scripts = str(Path(site.getuserbase()) / "bin")
    inherited = os.environ.get("PATH", os.defpath)
    return os.pathsep.join([sysconfig.get_path("scripts"), inherited, user_scripts])


def _python_path() -> str:
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [os.path.abspath(path) for path in inherited if path]
    root = Path(__file__).parents[2]
    if root.name != "site-packages":  # a checkout, which the children must import too
        paths.insert(0, str(root))
    return os.pathsep.join(paths)


def _no_proxy() -> str:
    inherited = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    loopback = "127.0.0.1,localhost"
    return f"{inherited},{loopback}" if inherited else loopback


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class SupervisedProcess:
    """One long-lived program under a reaper process, and short commands that share its home."""

    def __init__(self) -> None:
        short = len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH
        self.home = Path(tempfile.mkdtemp(prefix="fl", dir=None if short else "/tmp"))
        self.environment = quiet_environment(self.home)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it outlives the home, until `close`
        self._reaper: subprocess.Popen[bytes] | None = None

    def start(self, command: list[str], log: Path | None = None, grace: float = 0) -> None:
        """Start the program. With `grace`, closing sends SIGTERM that long before it kills."""
        if log:
            self._log.close()
            self._log = log.open("a+b")
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(self.home), str(grace), *command],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=self.home,
            env=self.environment,
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which then stops the rest
        )

    def call(self, command: list[str], seconds: float | None = None) -> str:
        """Run a short command and return its output, or raise a RunError."""
        try:
            done = subprocess.run(
                command,
                cwd=self.home,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired as error:
            raise RunError(f"there was no answer within {seconds} s.") from error
        if done.returncode:
            raise RunError(
                f"`{' '.join(command[:2])}` failed:\n{(done.stdout + done.stderr).strip()[-1500:]}"
            )
        return done.stdout

    def has_exited(self) -> bool:
        return self._reaper is not None and self._reaper.poll() is not None

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            if self.has_exited() or time.monotonic() > deadline:
                raise EngineError(f"{what} did not start. Its log ends:\n{self.log_text()[-1500:]}")
            time.sleep(0.02)

    def log_text(self) -> str:
        """Return the last megabyte of the program's output."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), 2**20, max(0, size - 2**20)).decode(errors="replace")

    def close(self) -> None:
        if self._reaper:
            with suppress(BrokenPipeError):
                self._reaper.communicate(b"stop")
            self._reaper = None
        self._log.close()
        shutil.rmtree(self.home, ignore_errors=True)

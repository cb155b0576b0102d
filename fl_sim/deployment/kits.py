"""The layout of the kits that `fl-sim provision` makes."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import psutil

from fl_sim.engines.processes import is_listening
from fl_sim.io.files import read_json, read_versioned
from fl_sim.utils.errors import InputError

KIT_FORMAT = 1


@dataclass(frozen=True)
class Kit:
    """A folder with the keys, certificates and address that one party of a federation needs."""

    path: Path
    role: ClassVar[str]

    @property
    def info_file(self) -> Path:
        return self.path / "kit.json"

    @property
    def authority_file(self) -> Path:
        return self.path / "authority.crt"

    @cached_property
    def info(self) -> dict[str, Any]:
        """The contents of kit.json."""
        if not self.info_file.is_file():
            raise InputError(
                f"{self.path} is not a kit: it has no kit.json. `fl-sim provision` makes them."
            )
        info = read_versioned(self.info_file, KIT_FORMAT)
        if info.get("role") != self.role:
            raise InputError(
                f"{self.path} is a {info.get('role')} kit, and this needs a {self.role} kit."
            )
        return info

    @property
    def address(self) -> str:
        host = self.info["host"]
        return f"[{host}]:{self.info['port']}" if ":" in host else f"{host}:{self.info['port']}"

    def require(self, *files: Path) -> None:
        """Raise unless this is a kit of the right role, with its certificate and these files."""
        _ = self.info  # reading it checks the role
        for file in (self.authority_file, *files):
            if not file.is_file():
                raise InputError(
                    f"the kit {self.path} lacks {file.name}. Copy the whole folder again."
                )


class ServerKit(Kit):
    role = "server"

    @property
    def certificate_file(self) -> Path:
        return self.path / "server.crt"

    @property
    def key_file(self) -> Path:
        return self.path / "server.key"

    @property
    def serving_file(self) -> Path:
        """The file in which `fl-sim serve` lists its process, port, nodes and connected sites."""
        return self.path / "serving.json"

    @property
    def launches_folder(self) -> Path:
        return self.path / "launches"

    @property
    def bell_file(self) -> Path:
        """A file that is touched when there are new messages, so the proxy need not poll."""
        return self.launches_folder / "bell"

    @property
    def runs_folder(self) -> Path:
        return self.path / "runs"

    def serving(self) -> dict[str, Any] | None:
        """Return the contents of serving.json, or None unless its server is still running."""
        with suppress(InputError):  # no server has written the file yet
            serving: dict[str, Any] = read_json(self.serving_file)
            if psutil.pid_exists(serving["pid"]) and is_listening(serving["port"]):
                return serving
        return None

    def public_key_file(self, site: str) -> Path:
        return self.path / "sites" / f"{site}.pub"

    def sites(self) -> list[str]:
        return sorted(file.stem for file in (self.path / "sites").glob("*.pub"))


class SiteKit(Kit):
    role = "site"

    @property
    def name(self) -> str:
        return str(self.info["name"])

    @property
    def key_file(self) -> Path:
        return self.path / "site.key"

    @property
    def default_state(self) -> Path:
        return self.path / "state"


def is_server_kit(folder: Path) -> bool:
    file = ServerKit(folder).info_file
    return file.is_file() and read_versioned(file, KIT_FORMAT).get("role") == ServerKit.role

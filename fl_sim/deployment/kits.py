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
    path: Path
    role: ClassVar[str]

    @property
    def about_file(self) -> Path:
        return self.path / "kit.json"

    @property
    def authority_file(self) -> Path:
        return self.path / "authority.crt"

    @cached_property
    def about(self) -> dict[str, Any]:
        if not self.about_file.is_file():
            raise InputError(
                f"{self.path} is not a kit: it has no kit.json. `fl-sim provision` makes them."
            )
        about = read_versioned(self.about_file, KIT_FORMAT)
        if about.get("role") != self.role:
            raise InputError(
                f"{self.path} is a {about.get('role')} kit, and this needs a {self.role} kit."
            )
        return about

    @property
    def address(self) -> str:
        host = self.about["host"]
        return f"[{host}]:{self.about['port']}" if ":" in host else f"{host}:{self.about['port']}"

    def require(self, *files: Path) -> None:
        for file in (self.authority_file, *files) if self.about else ():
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
        """From `fl-sim serve`: its process and SuperLink, each site's node, and who is there."""
        return self.path / "serving.json"

    @property
    def launches_folder(self) -> Path:
        return self.path / "launches"

    @property
    def bell_file(self) -> Path:
        """Touched when there are new messages, so that the proxy need not keep asking."""
        return self.launches_folder / "bell"

    @property
    def runs_folder(self) -> Path:
        return self.path / "runs"

    def serving(self) -> dict[str, Any] | None:
        with suppress(InputError):  # no server has written the file yet
            serving: dict[str, Any] = read_json(self.serving_file)
            return (
                serving
                if psutil.pid_exists(serving["pid"]) and is_listening(serving["port"])
                else None
            )
        return None

    def public_key_file(self, site: str) -> Path:
        return self.path / "sites" / f"{site}.pub"

    def sites(self) -> list[str]:
        return sorted(file.stem for file in (self.path / "sites").glob("*.pub"))


class SiteKit(Kit):
    role = "site"

    @property
    def name(self) -> str:
        return str(self.about["name"])

    @property
    def key_file(self) -> Path:
        return self.path / "site.key"

    @property
    def default_state(self) -> Path:
        return self.path / "state"


def is_server_kit(folder: Path) -> bool:
    file = ServerKit(folder).about_file
    return file.is_file() and read_versioned(file, KIT_FORMAT).get("role") == ServerKit.role

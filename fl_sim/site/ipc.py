"""The files through which a site's main process, its SuperNode and its worker communicate."""

import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from fl_sim.deployment import certificates
from fl_sim.io.files import replacing, restrict_to_owner
from fl_sim.protocol.queries import QUERY_KINDS
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import MachineError


class Activity(BaseModel):
    """A summary of the last instruction that the worker took up."""

    launch: str
    run: str
    kind: str
    round: int | None

    @property
    def ends_run(self) -> bool:
        return self.kind in ("finish", "cancel", *QUERY_KINDS)


@dataclass(frozen=True)
class IpcDirectory:
    """A private folder of small files, which lasts while the site is running.

    Beside the keys, the main process writes `port` (the SuperNode's), `connected`, `retire` (a
    request that the worker exit) and `why` (the reason for killing it). The worker writes `ready`,
    `claim` (the message in hand) and `work` (an Activity). `probe` only tests the disk.
    """

    state: SiteState

    def file(self, name: str) -> Path:
        return self.state.path / ".desk" / name

    def create(self) -> None:
        """Make the folder with new keys, so that no other user can pose as either process."""
        self.clear()
        restrict_to_owner(self.file(""))
        authority, key = certificates.new_key(), certificates.new_key()
        contents = {
            "secret": secrets.token_bytes(32),
            "authority.crt": certificates.authority_certificate(authority),
            "node.crt": certificates.server_certificate(key, authority, "127.0.0.1"),
            "node.key": certificates.pem(key),
        }
        for name, content in contents.items():
            self.file(name).touch(0o600)
            self.file(name).write_bytes(content)

    def clear(self) -> None:
        shutil.rmtree(self.file(""), ignore_errors=True)

    def put(self, name: str, text: str) -> None:
        with replacing(self.file(name), durable=False) as partial:
            partial.write_text(text, encoding="utf-8")

    def try_put(self, name: str, text: str) -> bool:
        """Write a file if the disk has room, and say whether it had."""
        try:
            self.put(name, text)
        except MachineError:
            return False
        return True

    def get(self, name: str) -> str:
        """Return a file's text, or "" if it does not exist."""
        with suppress(FileNotFoundError):
            return self.file(name).read_text(encoding="utf-8")
        return ""

    def drop(self, *names: str) -> None:
        for name in names:
            self.file(name).unlink(missing_ok=True)

    def last_activity(self) -> Activity | None:
        text = self.get("work")
        return Activity.model_validate_json(text) if text else None

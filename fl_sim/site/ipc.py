"""The files through which a site's process, its SuperNode and its resident worker meet."""

import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from fl_sim.deployment import certificates
from fl_sim.io.files import make_private, replacing
from fl_sim.site.state import SiteState


class Work(BaseModel):
    """The last task that the worker took up."""

    launch: str
    run: str
    kind: str
    round: int | None

    @property
    def ends_run(self) -> bool:
        return self.kind in ("finish", "cancel")


@dataclass(frozen=True)
class IpcDirectory:
    state: SiteState

    def file(self, name: str) -> Path:
        return self.state.path / ".desk" / name

    def lay(self) -> None:
        """With new keys, so that the machine's other users can pose as neither process."""
        self.clear()
        make_private(self.file(""))
        authority, key = certificates.new_key(), certificates.new_key()
        for name, content in {
            "secret": secrets.token_bytes(32),
            "authority.crt": certificates.authority_certificate(authority),
            "node.crt": certificates.server_certificate(key, authority, "127.0.0.1"),
            "node.key": certificates.pem(key),
        }.items():
            self.file(name).touch(0o600)
            self.file(name).write_bytes(content)

    def clear(self) -> None:
        shutil.rmtree(self.file(""), ignore_errors=True)

    def put(self, name: str, text: str) -> None:
        with replacing(self.file(name), durable=False) as partial:
            partial.write_text(text, encoding="utf-8")

    def get(self, name: str) -> str:
        """Empty if there is none."""
        with suppress(FileNotFoundError):
            return self.file(name).read_text(encoding="utf-8")
        return ""

    def drop(self, *names: str) -> None:
        for name in names:
            self.file(name).unlink(missing_ok=True)

    def work(self) -> Work | None:
        return Work.model_validate_json(text) if (text := self.get("work")) else None

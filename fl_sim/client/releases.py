"""On a real site, a noisy or masked reply is stored and charged before it leaves, and only once."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fl_sim.basics.errors import InputError
from fl_sim.basics.files import write_text
from fl_sim.basics.seeds import digest
from fl_sim.basics.tensor_files import Tensors, load_tensors, save_tensors
from fl_sim.client.storage import Trained, Work
from fl_sim.privacy.ledger import Account, Ledger
from fl_sim.privacy.masks import occasion
from fl_sim.privacy.streams import KEY_BYTES
from fl_sim.protocol.messages import Report, Task

_KEPT_REPLIES = 3  # a server that resumes goes back two rounds at most


@dataclass(frozen=True)
class Releases:
    folder: Path
    ledger: Ledger

    def once(
        self, task: Task, received: Tensors, work: Work, price: Callable[[str], Account] | None
    ) -> Trained:
        """A repeated task gets the stored reply. `price` gives the account after a release."""
        assert task.turn is not None
        job = task.job
        on = occasion(job, task.turn, received)
        name = digest(on, task.versions)
        file, mark = self.folder / f"reply-{name}.safetensors", self.folder / f"masked-{on[:32]}"
        if (
            job.settings.is_masked
            and mark.exists()
            and not (mark.read_text() == name and file.exists())
        ):
            raise InputError("it has masked another reply for this round, and uses no mask twice")
        if not file.exists():
            if price:
                price("")  # so that a refusal comes before the work
            _store(file, work(os.urandom(KEY_BYTES)))
        trained, release = _load(file)
        if price:
            self.ledger.enter(job.run_id, price(release))
        if job.settings.is_masked:
            write_text(mark, name)
        self.forget(keep=_KEPT_REPLIES, apart_from=file)
        return trained

    def forget(self, keep: int = 0, apart_from: Path | None = None) -> None:
        files = sorted(self.folder.glob("reply-*"), key=lambda file: -file.stat().st_mtime_ns)
        for file in set(files[keep:]) - {apart_from}:
            file.unlink()


def _store(file: Path, trained: Trained) -> None:
    tensors = {f"upload/{name}": one for name, one in trained.upload.items()}
    tensors |= {f"private/{name}": one for name, one in trained.private.items()}
    note = {"report": trained.report.model_dump(mode="json"), "release": os.urandom(8).hex()}
    save_tensors(file, tensors, note)


def _load(file: Path) -> tuple[Trained, str]:
    tensors, note = load_tensors(file)
    upload, private = (
        {name.removeprefix(part): one for name, one in tensors.items() if name.startswith(part)}
        for part in ("upload/", "private/")
    )
    return Trained(Report.model_validate(note["report"]), upload, private), note["release"]

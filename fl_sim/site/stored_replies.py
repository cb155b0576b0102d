"""On a real site, a noised or masked reply is charged and stored before it leaves."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fl_sim.client.storage import Trained, Work
from fl_sim.io.files import read_json, sync, write_json, write_text, writing
from fl_sim.io.tensors import Tensors, load_tensors, save_tensors
from fl_sim.models.devices import is_out_of_memory
from fl_sim.privacy.secure_aggregation import occasion
from fl_sim.privacy.secure_random import KEY_BYTES, Stream
from fl_sim.protocol.messages import ClientResult, Instruction
from fl_sim.protocol.privacy import Mechanism, NoisedTables
from fl_sim.site.charging import OverspentError
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.seeds import digest

_KEPT_REPLIES = 3  # a server that resumes goes back two rounds at most


class MaskReuseError(InputError):
    """A second reply for one round would show the server the difference of the two."""


@dataclass(frozen=True)
class Charge:
    cost: Mechanism
    enter: Callable[[str], None]
    """It charges the release with that id, unless it is charged already, or else raises."""


def instruction_name(instruction: Instruction, received: Tensors) -> str:
    """Name a task by all that its result depends on, apart from the site's own images and noise."""
    assert instruction.round_info is not None
    return digest(occasion(instruction.job, instruction.round_info, received), instruction.versions)


def new_release_id() -> str:
    return os.urandom(8).hex()


@dataclass(frozen=True)
class Releases:
    folder: Path
    keyed_hash: Callable[[str], str]
    """It names a charge that awaits its work, so that no file from a kit can pass for one."""

    def once(
        self, instruction: Instruction, received: Tensors, work: Work, charge: Charge | None
    ) -> Trained:
        """Have a round's training done and stored. A repeated task gets the stored reply."""
        assert instruction.round_info is not None
        name, uses_secagg = (
            instruction_name(instruction, received),
            instruction.job.settings.uses_secagg,
        )
        file = self.folder / f"reply-{name}.safetensors"
        mark = (
            self.folder
            / f"masked-{occasion(instruction.job, instruction.round_info, received)[:32]}"
        )
        if uses_secagg and mark.exists() and not (mark.read_text() == name and file.exists()):
            raise MaskReuseError(
                "it has masked another reply for this round, and uses no mask twice"
            )
        if not file.exists():
            self._work(file, work, charge)
        trained, release = _load(file)
        if charge:
            charge.enter(release)  # release 0.2.0 stored a reply before it charged it
        if uses_secagg:
            write_text(mark, name)
        self.forget(keep=_KEPT_REPLIES, apart_from=file)
        return trained

    def scores_once(
        self, name: str, noise: Callable[[Stream], NoisedTables], charge: Charge
    ) -> NoisedTables:
        """Have a split's scores noised and stored. Nothing can fail between that and the charge."""
        file = self.folder / f"scores-{name}.json"
        if not file.exists():
            tables = noise(Stream(os.urandom(KEY_BYTES)))
            write_json(file, {"release": new_release_id(), "tables": tables.model_dump()})
        stored = read_json(file)
        try:
            charge.enter(stored["release"])
        except OverspentError:
            file.unlink()
            raise
        return NoisedTables.model_validate(stored["tables"])

    def _work(self, file: Path, work: Work, charge: Charge | None) -> None:
        """Charge before the work, and store its result in `file`.

        If the process is killed or the machine fails, nothing has left, so the next attempt uses
        the same charge. Any other failure may depend on the images, and so uses it up.
        """
        if charge is None:
            _store(file, work(os.urandom(KEY_BYTES)), new_release_id())
            return
        name = self.keyed_hash(f"{self.folder.name} {charge.cost.model_dump_json()}")
        pending = self.folder / f"pending-{name}.safetensors"
        if not pending.exists():
            save_tensors(pending, {}, {"release": new_release_id()})
        release = load_tensors(pending)[1]["release"]
        try:
            charge.enter(release)
            _store(pending, work(os.urandom(KEY_BYTES)), release)
        except Exception as error:
            if not (isinstance(error, MachineError) or is_out_of_memory(error)):
                pending.unlink()
            raise
        with writing(file):
            pending.replace(file)  # in one step, so that no other work can have the same charge
            sync(self.folder)

    def forget(self, keep: int = 0, apart_from: Path | None = None) -> None:
        files = sorted(self.folder.glob("reply-*"), key=lambda file: -file.stat().st_mtime_ns)
        for file in set(files[keep:]) - {apart_from}:
            file.unlink()


def _store(file: Path, trained: Trained, release: str) -> None:
    tensors = {f"upload/{name}": one for name, one in trained.upload.items()}
    tensors |= {f"private/{name}": one for name, one in trained.private.items()}
    note = {"report": trained.report.model_dump(mode="json"), "release": release}
    save_tensors(file, tensors, note)


def _load(file: Path) -> tuple[Trained, str]:
    tensors, note = load_tensors(file)
    upload, private = (
        {name.removeprefix(part): one for name, one in tensors.items() if name.startswith(part)}
        for part in ("upload/", "private/")
    )
    return Trained(ClientResult.model_validate(note["report"]), upload, private), note["release"]

"""A site's replies under noise or secure aggregation, charged and stored before they leave."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fl_sim.client.storage import Trained, Work
from fl_sim.io.files import read_json, sync, write_json, write_text, writing
from fl_sim.io.tensors import Tensors, load_tensors, save_tensors
from fl_sim.models.devices import is_out_of_memory
from fl_sim.privacy.secure_aggregation import round_context
from fl_sim.privacy.secure_random import KEY_BYTES, Stream
from fl_sim.protocol.messages import ClientResult, Instruction
from fl_sim.protocol.privacy import Mechanism
from fl_sim.protocol.record import Record
from fl_sim.site.charging import OverspentError
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.seeds import digest

R = TypeVar("R", bound=Record)

_KEPT_REPLIES = 3  # a server that resumes goes back two rounds at most


class SecaggReuseError(InputError):
    """A round's pairwise masks were used already. Reuse would reveal two replies' difference."""


@dataclass(frozen=True)
class Charge:
    """The cost of a release, and the function that enters it in the ledger."""

    cost: Mechanism
    enter: Callable[[str], None]
    """Charge the release with this id, unless it is charged already. Raise if it does not fit."""


def instruction_name(instruction: Instruction, received: Tensors) -> str:
    """Hash everything that a result depends on, apart from the site's own images and noise."""
    assert instruction.round_info is not None
    return digest(
        round_context(instruction.job, instruction.round_info, received), instruction.versions
    )


def new_release_id() -> str:
    return os.urandom(8).hex()


@dataclass(frozen=True)
class Releases:
    """One run's stored replies, by which a repeated instruction reveals and costs nothing more."""

    folder: Path
    keyed_hash: Callable[[str], str]
    """The hash that names a pending charge's file, so that no file from a kit can pass for one."""

    def once(
        self, instruction: Instruction, received: Tensors, work: Work, charge: Charge | None
    ) -> Trained:
        """Train for a round and store the reply. A repeated instruction gets the stored reply."""
        assert instruction.round_info is not None
        name = instruction_name(instruction, received)
        uses_secagg = instruction.job.settings.uses_secagg
        file = self.folder / f"reply-{name}.safetensors"
        context = round_context(instruction.job, instruction.round_info, received)
        marker = self.folder / f"masked-{context[:32]}"
        if uses_secagg and marker.exists() and not (marker.read_text() == name and file.exists()):
            raise SecaggReuseError(
                "it has masked another reply for this round, and uses no mask twice"
            )
        if not file.exists():
            self._charge_and_train(file, work, charge)
        trained, release = _load(file)
        if charge:
            charge.enter(release)  # a reply that fl-sim 0.2.0 stored may not be charged yet
        if uses_secagg:
            write_text(marker, name)
        self.forget(keep=_KEPT_REPLIES, spare=file)
        return trained

    def scores_once(
        self, name: str, noise: Callable[[Stream], R], charge: Charge, kind: type[R]
    ) -> R:
        """Noise and store some figures, with no step that can fail before the charge."""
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
        return kind.model_validate(stored["tables"])

    def _charge_and_train(self, file: Path, work: Work, charge: Charge | None) -> None:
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

    def forget(self, keep: int = 0, spare: Path | None = None) -> None:
        """Delete the stored replies, except for the newest `keep` and the file `spare`."""
        files = sorted(self.folder.glob("reply-*"), key=lambda file: -file.stat().st_mtime_ns)
        for file in set(files[keep:]) - {spare}:
            file.unlink()


def _store(file: Path, trained: Trained, release: str) -> None:
    tensors = {f"upload/{name}": tensor for name, tensor in trained.upload.items()}
    tensors |= {f"private/{name}": tensor for name, tensor in trained.private.items()}
    note = {"report": trained.report.model_dump(mode="json"), "release": release}
    save_tensors(file, tensors, note)


def _load(file: Path) -> tuple[Trained, str]:
    """Return a stored reply and the id of its release."""
    tensors, note = load_tensors(file)
    report = ClientResult.model_validate(note["report"])
    trained = Trained(report, _under("upload/", tensors), _under("private/", tensors))
    return trained, note["release"]


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }

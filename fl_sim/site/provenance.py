"""The check that a site's state is its own, since the operator could put state in a kit.

The machine remembers a hash of each state's keys, pins and ledger id, in the user's own folder.
"""

import hashlib
import logging
import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from fl_sim.io.files import holds_other_things, restrict_to_owner, write_text, writing
from fl_sim.io.locks import LOCK_NAME
from fl_sim.privacy.keys import EXCHANGE_KEY
from fl_sim.utils.errors import InputError, MachineError

if TYPE_CHECKING:
    from fl_sim.site.state import SiteState

log = logging.getLogger("fl_sim")

_NOT_STATE = (LOCK_NAME, "dataset")


def user_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "fl-sim"


def is_foreign(state: "SiteState") -> bool:
    """Say whether the folder holds state that was neither made nor accepted on this machine."""
    if not holds_other_things(state.path, _NOT_STATE):
        return False
    try:
        return not _marker_file(state).exists()
    except (InputError, OSError):
        return True


def warning(state: "SiteState") -> str:
    """Return a warning that says what to do about foreign state, or "" for the site's own."""
    if not is_foreign(state):
        return ""
    command = f"fl-sim pin {shlex.quote(str(_pin_argument(state)))}"
    return (
        f"this machine does not know the state in {state.path} as its own. If it came with the "
        "kit, the operator may know its keys, and may have written its pins and its ledger.\n"
        f"If you are not sure where it came from, run: {command} --new-key\n"
        f"If it is yours, from an earlier release or another machine: {command} --accept-state"
    )


def claim_if_new(state: "SiteState") -> None:
    """Record a state folder that is still empty as this machine's own."""
    if holds_other_things(state.path, _NOT_STATE):
        return
    try:
        accept(state)
    except MachineError as error:  # a service may have no home, and must still start
        log.warning(
            "%s\nSet XDG_STATE_HOME to a folder in which this machine can note its own state.",
            str(error).partition("\n")[0],
        )


def accept(state: "SiteState") -> None:
    """Remember the state, as it is now, as this machine's own."""
    restrict_to_owner(state.path)
    state.keyring("").create()
    with state.editing_ledger() as ledger:
        ledger.id = ledger.id or os.urandom(16).hex()
    write_text(_marker_file(state), f"{state.path}\n")


def renew(state: "SiteState") -> None:
    """Set aside everything that could give the operator a secret or a permission, and make keys.

    Nothing is deleted. The ledger keeps its spending, and its unfinished runs are ended.
    """
    aside = state.path / f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    with state.editing_ledger() as ledger:
        ledger.id = ""
        for run in list(ledger.runs):
            ledger.end(run)
    patterns = (
        "keys",
        "approvals",
        "runs/*/approved-*",
        f"runs/*/{EXCHANGE_KEY}",
        "runs/*/reply-*",
    )
    _move(state, patterns, aside)
    accept(state)


def withdraw_foreign_approvals(state: "SiteState") -> None:
    """Set aside the approvals in foreign state, since the operator may have written them."""
    if is_foreign(state):
        _move(state, ("approvals/*.yes", "runs/*/approved-*"), state.path / "set-aside-approvals")


def _move(state: "SiteState", patterns: tuple[str, ...], aside: Path) -> None:
    for path in [path for pattern in patterns for path in state.path.glob(pattern)]:
        target = aside / path.relative_to(state.path)
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


def _marker_file(state: "SiteState") -> Path:
    """Return the file whose existence marks this state as the machine's own."""
    contents = [*state.keyring("").secrets_as_hex(), state.read_ledger().id]
    return user_folder() / "own-states" / hashlib.sha256(repr(contents).encode()).hexdigest()


def _pin_argument(state: "SiteState") -> Path:
    """Return the folder to give `fl-sim pin`. Until a site has run, only its kit has its name."""
    return state.path if state.info_file.exists() else state.path.parent

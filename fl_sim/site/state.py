"""The layout of a real site's state."""

import datetime
import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_sim import __version__
from fl_sim.deployment.kits import SiteKit
from fl_sim.io.files import read_versioned, restrict_to_owner, write_json, writing
from fl_sim.privacy.keys import Keyring
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.site import provenance
from fl_sim.site.policy import Policy, read_policy
from fl_sim.site.privacy_ledger import Ledger
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import file_name

SITE_STATE_FORMAT = 1
SITE_STATE_VARIABLE = "FL_SIM_SITE_STATE"


@dataclass(frozen=True)
class SiteState:
    """The folder in which a site keeps its keys, its ledger, its log and its runs."""

    path: Path

    @property
    def info_file(self) -> Path:
        """The file that holds the site's name, its policy and its own settings."""
        return self.path / "site.json"

    @property
    def sent_file(self) -> Path:
        return self.path / "sent.jsonl"

    @property
    def ledger_file(self) -> Path:
        return self.path / "ledger.json"

    @property
    def split_file(self) -> Path:
        """The file that holds the classes and split fractions of a site with a privacy limit."""
        return self.path / "split.json"

    @property
    def inventory_file(self) -> Path:
        return self.path / "inventory.json"

    def read_ledger(self) -> Ledger:
        return Ledger.read(self.ledger_file)

    def editing_ledger(self) -> AbstractContextManager[Ledger]:
        return Ledger.editing(self.ledger_file)

    def keyring(self, name: str) -> Keyring:
        return Keyring(self.path / "keys", name)

    def read_info(self) -> dict[str, Any]:
        return read_versioned(self.info_file, SITE_STATE_FORMAT)

    def read_policy(self) -> Policy:
        return read_policy(self.read_info().get("policy"))

    def require_name(self, name: str) -> None:
        if not self.info_file.exists():
            return
        owner = self.read_info()["name"]
        if owner != name:
            raise InputError(f"{self.path} is the state of the site '{owner}', not of '{name}'.")

    def set_up(
        self, name: str, kit: Path, site_settings: RawSettings, policy: Policy, starts: bool = True
    ) -> None:
        """Store the site's settings. If the site `starts`, its images will be listed anew."""
        self.require_name(name)
        provenance.claim_if_new(self)
        settings = validate(site_settings)
        stored_settings = settings.model_dump(mode="json", include=set(site_settings))
        stored_settings["cache_dir"] = str(settings.cache_folder)
        info = {
            "format": SITE_STATE_FORMAT,
            "name": name,
            "kit": str(kit),
            "imports": str(Path.cwd()),
            "settings": stored_settings,
            "policy": policy.as_written(),
        }
        restrict_to_owner(self.path)
        has_changed = not self.info_file.exists() or self.read_info() != info
        if has_changed:
            write_json(self.info_file, info)
        if starts or has_changed:
            self.inventory_file.unlink(missing_ok=True)

    def log_sent(self, kind: str, run: str = "", **fields: Any) -> None:
        """Append an entry to sent.jsonl."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        defaults: dict[str, Any] = {
            "time": now,
            "run": run,
            "round": None,
            "kind": kind,
            "not_sent": "",
            "release": __version__,
            "report": {},
            "tensors": {},
        }
        with writing(self.sent_file), self.sent_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(defaults | fields) + "\n")

    def run(self, run_id: str) -> Path:
        return self.path / "runs" / file_name(run_id)


def site_state_in(folder: Path) -> SiteState | None:
    """Return the state in a folder, which may be the state folder itself or the site's kit."""
    states = SiteState(folder), SiteState(SiteKit(folder).default_state)
    return next((state for state in states if state.info_file.exists()), None)

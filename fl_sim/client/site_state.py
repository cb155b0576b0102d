"""The layout of a real site's state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_sim.basics.files import read_versioned
from fl_sim.basics.names import file_name

SITE_STATE_FORMAT = 1
SITE_STATE_VARIABLE = "FL_SIM_SITE_STATE"


@dataclass(frozen=True)
class SiteState:
    path: Path

    @property
    def about_file(self) -> Path:
        """The site's name, and the settings that are its own."""
        return self.path / "site.json"

    @property
    def sent_file(self) -> Path:
        return self.path / "sent.jsonl"

    def read_about(self) -> dict[str, Any]:
        return read_versioned(self.about_file, SITE_STATE_FORMAT)

    def run(self, run_id: str) -> Path:
        return self.path / "runs" / file_name(run_id)

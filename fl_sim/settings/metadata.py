"""The metadata that each setting declares beside its type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

METHOD, DATA, SPLIT, MODEL = "Method and aggregator", "Data", "Split", "Model"
TRAINING, FAULTS, MACHINE, PLACE = "Training", "Faults", "Machine", "Where it runs"
PRIVACY, REPORT = "Privacy", "What reports show"
COMPARE = "Comparing"


@dataclass(frozen=True)
class Info:
    """Everything that the rest of the code needs to know about a setting."""

    group: str
    """The heading under which `--help` lists it."""
    help: str
    on_resume: Literal["fixed", "free", "warn"] = "fixed"
    """Whether a run may resume with another value. `warn` means that rounding may then differ."""
    is_path: Callable[[str], bool] = lambda _: False
    """A test of whether a given value is a path, which is then made absolute."""
    local: bool = False
    """Whether it names something on this machine, and so is blanked for other machines."""
    site: bool = False
    """Whether a real site may set it for itself."""
    launcher: bool = False
    """Whether only the launcher uses it, so that plain `flwr run` does not take it."""
    exported: bool = False
    """Whether an exported model needs it."""
    onboard: bool = False
    """Whether `fl-sim onboard` takes it, beside a site's own settings."""

"""What is declared of a setting, beside its type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

METHOD, DATA, SPLIT, MODEL = "Method and server rule", "Data", "Split", "Model"
TRAINING, FAULTS, MACHINE, PLACE = "Training", "Faults", "Machine", "Where it runs"
PRIVACY = "Privacy"


@dataclass(frozen=True)
class About:
    """All that the rest of the code knows of a setting."""

    group: str
    meaning: str
    on_resume: Literal["fixed", "free", "warn"] = "fixed"
    """Whether a run may go on with another value; `warn` if that can change last bits."""
    is_path: Callable[[str], bool] = lambda _: False
    local: bool = False
    """It names something on this machine, and is blank in what other machines get."""
    site: bool = False
    """A real site may have its own."""
    launcher: bool = False
    """Plain `flwr run` has no use for it."""
    exported: bool = False
    """An exported model needs it."""
    onboard: bool = False
    """`fl-sim onboard` takes it, as it does a site's own."""

"""The settings that identify a run, and the default folder that is named after them."""

import os
import re
from pathlib import Path
from typing import Any

from fl_sim.settings.fields import ARGUMENT_KEYS, Settings, keys_where
from fl_sim.settings.spelling import dashed
from fl_sim.settings.values import is_named_data
from fl_sim.utils.seeds import digest

# Release 0.1.0 hashed these keys, so the list never changes. A later key counts only when it is
# not at its default, or a command from that release would get another folder.
_FIRST_KEYS = """method method-args data classes bit-depth subset partition clients alpha shards
min-samples test-fraction val-fraction keep-splits target server-data model model-args weights
image-size fraction local-epochs batch-size lr optimizer momentum weight-decay augment seed
eval-every precision federation""".split()  # noqa: SIM905
# Sites hold hashes of identities from before these keys, so they count only when they are set.
_LATER_KEYS = (
    *("init_from", "hash_split", "folds", "fold", "client_sampler"),
    *("backbone_lr", "slices", "axes", "pooling"),
)


def identity(settings: Settings) -> dict[str, Any]:
    """Return the values that a resumed run must keep. Files may move, so paths are left out.

    Their contents are compared elsewhere.
    """
    values = _fixed_values(settings) | {"federation": "sites" if settings.federation else ""}
    for key in _LATER_KEYS:
        if getattr(settings, key) == Settings.model_fields[key].default:
            del values[dashed(key)]
    if not is_named_data(settings.data):
        values["data"] = "a file"
    return {
        key: "a file" if isinstance(value, str) and os.path.isabs(value) else value
        for key, value in values.items()
    }


def default_out(settings: Settings) -> Path:
    """Return a folder that depends only on the settings, so that a repeated command resumes."""
    defaults = _fixed_values(Settings.model_construct())
    values = {
        key: value
        for key, value in _fixed_values(settings).items()
        if key.partition(".")[0] in _FIRST_KEYS or value != defaults.get(key)
    }
    label = re.sub(r"[^\w-]+", "-", f"{settings.method}-{Path(settings.data).stem}")
    return Path.cwd() / "runs" / f"{label}-{digest(values, settings.rounds)[:6]}"


def _fixed_values(settings: Settings) -> dict[str, Any]:
    fixed = {"federation", *keys_where(lambda info: info.on_resume == "fixed")}
    values = settings.model_dump(mode="json", include=fixed)
    for key in ARGUMENT_KEYS:
        values |= {f"{key}.{name}": value for name, value in values.pop(key).items()}
    return {dashed(key): value for key, value in values.items()}

"""The state of a stock Flower SuperNode, which names its images in `--node-config`."""

import logging
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

from fl_sim.settings.fields import SITE_KEYS
from fl_sim.settings.layers import normalize
from fl_sim.settings.spelling import dashed, underscored
from fl_sim.site.policy import read_policy
from fl_sim.site.provenance import user_folder
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import file_name
from fl_sim.utils.seeds import digest

_KEYS = (*SITE_KEYS, "name", "state", "policy")


def stock_state(node_config: Mapping[str, object], starts: bool = False) -> SiteState | None:
    """Set up and return the node's state, or return None if it names no data of its own.

    A simulation's worker names none. Keys that belong to other apps are ignored.
    """
    given = {underscored(key): value for key, value in node_config.items()}
    if not given.get("data"):
        return None
    for key in given.keys() - _KEYS:
        close = get_close_matches(key, _KEYS, n=1, cutoff=0.85)
        if close:
            raise InputError(
                f"--node-config has '{dashed(key)}'. Did you mean '{dashed(close[0])}'?"
            )
    own = normalize({key: given[key] for key in SITE_KEYS if key in given}, Path.cwd())
    name = str(given.get("name", "")).strip() or Path(str(own["data"])).stem
    default = user_folder() / f"{file_name(name)}-{digest(own['data'])[:6]}"
    state = SiteState(_path(given.get("state") or default))
    if not state.info_file.exists():
        logging.getLogger("flwr").info("fl-sim keeps the state of '%s' in %s", name, state.path)
    policy = read_policy(_path(given["policy"]) if "policy" in given else None)
    state.set_up(name, state.path, own, policy, starts)
    return state


def _path(value: object) -> Path:
    return Path(str(value)).expanduser().absolute()

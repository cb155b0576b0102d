"""The values that a method logs on one client, in one round."""

import math
from typing import SupportsFloat

from torch import Tensor

from fl_sim.protocol.evaluation import MAX_LOGGED, MAX_LOGGED_NAME


class LoggedValues:
    def __init__(self) -> None:
        self._values: dict[str, list[SupportsFloat]] = {}

    def add(self, name: str, value: SupportsFloat) -> None:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_LOGGED_NAME):
            raise ValueError(f"a logged value needs a name of 1 to {MAX_LOGGED_NAME} characters")
        if name not in self._values and len(self._values) == MAX_LOGGED:
            raise ValueError(f"a method may log {MAX_LOGGED} names, and '{name}' is one more")
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"the logged value '{name}' must be one number")
        # A tensor is read only at the end, because reading it waits for the GPU.
        kept = value.detach().clone() if isinstance(value, Tensor) else float(value)
        self._values.setdefault(name, []).append(kept)

    def means(self) -> dict[str, float]:
        """Average each name's values. One that is not finite is left out, as JSON has none."""
        means = {name: sum(map(float, own)) / len(own) for name, own in self._values.items()}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}

"""How long a round's tensors take to travel between the server and a real site."""

import math
from collections.abc import Iterable

from fl_sim.protocol.plan import PhasePlan, Plan

EXAMPLE_MBITS = (100, 10, 0.5)


def bytes_per_round(plan: Plan) -> tuple[int, int]:
    """Return the most bytes that a site downloads at once, and uploads, in any round."""
    pairs = [
        _bytes_of(plan, phase, site)
        for phase in plan.phases
        for site in plan.split_sizes
        if not phase.on_server
    ]
    return max(pairs, key=sum, default=(0, 0))


def transfer_seconds(size: int, mbits: float) -> float:
    return 8 * size / (1e6 * mbits)


def _bytes_of(plan: Plan, phase: PhasePlan, site: str) -> tuple[int, int]:
    def count(names: Iterable[str]) -> int:
        return sum(math.prod(plan.tensors[name].shape) for name in names)

    shared = plan.names("shared")
    bytes_per_number_up = 8 if plan.settings.uses_secagg else 4
    down = 4 * count(phase.receives.get(site, shared))
    return down, bytes_per_number_up * count(phase.sends.get(site, shared))

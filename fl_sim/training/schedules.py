"""The learning rate over a phase."""

import math
from dataclasses import dataclass

_WARM_UP = 0.1


@dataclass(frozen=True)
class Cosine:
    """A linear warm-up, then half a cosine down to 0. Each round plays its own stretch of it."""

    round: int
    """Counted from 1, within the phase."""
    rounds: int

    def factor(self, step: int, steps: int) -> float:
        """At the middle of a step, so that neither the first nor the last is wasted."""
        done = min(1, (self.round - 1 + (step + 0.5) / steps) / self.rounds)
        if done < _WARM_UP:
            return done / _WARM_UP
        return (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2

"""The learning rate over a phase."""

import math
from dataclasses import dataclass

_WARM_UP = 0.1


@dataclass(frozen=True)
class Cosine:
    """A linear warm-up, then half a cosine down to 0. Each round covers its share of it."""

    round: int
    """The round's number within its phase, from 1."""
    rounds: int

    def factor(self, step: int, steps: int) -> float:
        """Return the factor at the middle of a step, so that no step has a rate of 0."""
        done = min(1, (self.round - 1 + (step + 0.5) / steps) / self.rounds)
        if done < _WARM_UP:
            return done / _WARM_UP
        return (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2

"""Tune the step size within the compiled loop, and the metric between its runs."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

# In a metric that fits, a longer step is of no use; a flat direction would ask for any length.
_MAX_LOG_STEP = float(np.log(10.0))


class StepSize(NamedTuple):
    """A Robbins-Monro search for the step size with a given mean acceptance.

    Dual averaging would end with a shorter step than asked for, since its iterates never settle.
    """

    log_value: Any
    age: Any

    def update(self, acceptance: Array, target: Array) -> "StepSize":
        gain = 2.5 * (self.age + 2.0) ** -0.7
        log_value = jnp.minimum(self.log_value + gain * (acceptance - target), _MAX_LOG_STEP)
        return StepSize(log_value, self.age + 1)


def warmup_windows(warmup: int) -> list[int]:
    """Lengths of the windows after each of which the metric changes; the rest tunes the step.

    The early ones are short, so that a metric that is far off is put right quickly.
    """
    windows: list[int] = []
    remaining, length = int(0.85 * warmup), 10.0
    while remaining >= 10:
        windows.append(remaining if remaining < 2.5 * length else int(length))
        remaining -= windows[-1]
        length *= 1.2 if len(windows) < 6 else 1.8
    return windows

"""Tune the step size within the compiled loop, and the metric between its runs."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

# In a metric that fits, a longer step is of no use; a flat direction would ask for any length.
_MAX_LOG_STEP = float(np.log(10.0))
WINDOW_NUMBERS = 3_000_000
"""The metric is fitted to about this many numbers at most, which bounds the memory."""


class Phase(IntEnum):
    """Of a chain. The early phase forgives energy errors, and only the last one tunes nothing."""

    EARLY = 0
    METRIC = 1
    STEP_SIZE = 2
    SAMPLING = 3

    @classmethod
    def of_window(cls, length: int) -> "Phase":
        return cls.EARLY if length < 50 else cls.METRIC


class StepSize(NamedTuple):
    """A Robbins-Monro search for the step size with a given mean acceptance.

    Dual averaging would end with a shorter step than asked for, since its iterates never settle.
    """

    log_value: Any
    age: Any

    @classmethod
    def first(cls) -> "StepSize":
        return cls(np.array(np.log(0.4)), np.zeros(()))

    def restarted(self, window: int) -> "StepSize":
        """The longer the window, the less its metric moves the step size."""
        return self._replace(age=np.array(window // 10, float))

    def update(self, acceptance: Array, target: Array) -> "StepSize":
        gain = 2.5 * (self.age + 2.0) ** -0.7
        log_value = jnp.minimum(self.log_value + gain * (acceptance - target), _MAX_LOG_STEP)
        return StepSize(log_value, self.age + 1)


def fall_tolerance(is_falling: Array, rise: Array, size: int) -> Array:
    """What to divide an energy error by while a chain may still be far from the mass.

    There an exact test would accept only tiny steps. An error of a tenth of the rise in log
    density does no harm. A rise of up to `size` is ordinary.
    """
    return jnp.where(is_falling, 1 + 0.1 * jnp.maximum(rise - size, 0), 1.0)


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


class Tunable[Result](Protocol):
    """One chain, or a batch of them."""

    @property
    def has_own_metric(self) -> bool:
        """Whether the target comes with a metric, so that only the step size is tuned."""

    def advance(self, iterations: int, phase: Phase) -> Iterator[Result]: ...

    def track(self, result: Result, length: int, seen: int) -> int:
        """Keep what the metric needs of a window's next iterations. Returns how many they are."""

    def end_window(self, length: int) -> None:
        """Fit the metric to what was kept."""


def warm_up[Result](sampler: Tunable[Result], warmup: int, done: int = 0) -> Iterator[Result]:
    """What is left of a warm-up after `done` iterations. The sampler is whole at each result."""
    windows = [] if sampler.has_own_metric else warmup_windows(warmup)
    for length in windows:
        seen, done = min(done, length), max(done - length, 0)
        for result in sampler.advance(length - seen, Phase.of_window(length)):
            seen += sampler.track(result, length, seen)
            if seen == length:
                sampler.end_window(length)
            yield result
    yield from sampler.advance(max(warmup - sum(windows) - done, 0), Phase.STEP_SIZE)

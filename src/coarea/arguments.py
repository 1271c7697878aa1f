"""Read the counts and seeds that users pass."""

import secrets
from numbers import Integral
from typing import Any

import numpy as np

from coarea.errors import ModelError


def check_integer(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
        raise ModelError(f"`{name}` must be an integer of at least {least}, not {value!r}.")


def seed_sequence(seed: int | None) -> np.random.SeedSequence:
    if seed is not None:
        check_integer("seed", seed, 0)
    # It is recorded in the trace, and netCDF holds no wider integer.
    return np.random.SeedSequence(secrets.randbits(63) if seed is None else int(seed))

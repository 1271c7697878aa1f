"""Read the starting points that a user gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coarea.errors import ModelError
from coarea.model.labels import aligned
from coarea.model.program import Program
from coarea.model.quantity import finite_array, unknown_name

Init = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def read_init(program: Program, init: Init, chains: int | None = None) -> np.ndarray:
    """Rows of unconstrained coordinates, with NaN for parameters that are not given.

    A list must have one for each of the `chains`. A dict gives four, which planning fills in apart.
    """
    if isinstance(init, Mapping):
        return np.tile(_coordinates(program, init), (4, 1))
    if not isinstance(init, Sequence) or not all(isinstance(one, Mapping) for one in init):
        raise ModelError("`init` must be a dict of parameter values, or a list of one per chain.")
    if len(init) != (chains or max(len(init), 1)):
        raise ModelError(f"`init` has {len(init)} entries for {chains or 'the'} chains.")
    return np.stack([_coordinates(program, one) for one in init])


def _coordinates(program: Program, init: Mapping[str, Any]) -> np.ndarray:
    layout = program.layout
    for name in init.keys() - set(program.names):
        raise unknown_name(name, program.parameters)
    given = [name for name in program.parameters if name in init]
    if not given:
        raise ModelError(f"`init` names none of the parameters: {', '.join(program.parameters)}.")
    defaults = program.values(layout.unravel(np.zeros(layout.size)))
    values = {name: defaults[name] for name in program.parameters}
    for name in given:
        what, shape = f"The `init` of {name!r}", values[name].shape
        value = finite_array(aligned(init[name], program, name, shape, what), what)
        if value.shape not in ((), shape):
            raise ModelError(f"{what} has shape {value.shape}, not {shape}.")
        values[name] = np.broadcast_to(value, shape)
    with np.errstate(all="ignore"):
        free = program.unconstrain(values)
    coordinates = np.full(layout.size, np.nan)
    for name in given:
        if not np.isfinite(free[name]).all():
            raise ModelError(f"The `init` of {name!r} is not strictly inside its support.")
        coordinates[layout.slices[name]] = np.ravel(free[name])
    return coordinates

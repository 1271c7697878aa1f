"""Say when draws that mix well sit far from what the user stated."""

from collections.abc import Iterator

import numpy as np
from jax import Array
from scipy.special import ndtri

from coarea.compilation import Rowwise
from coarea.model.constraint import Constraint
from coarea.model.model import Model
from coarea.model.program import Arrays, Layout, Parameter
from coarea.model.traced import Traced

_CHECKED_DRAWS = 64
# The chance that a constraint which agrees with the rest of the model is reported.
_FALSE_ALARM = 1e-6


def strains(model: Model, draws: Arrays) -> Iterator[str]:
    """For each soft constraint and each estimated law whose inputs are among the draws."""
    for constraint in model.constraints:
        # Other noise is there to allow outliers, and a free scale grows to meet them.
        if not constraint.is_soft or constraint.has_free_scale or constraint.noise is not None:
            continue
        if (values := _evaluate(model, constraint.quantity, draws)) is not None:
            yield from _far_rows(constraint, values[:, constraint.elements])
    for law in model.settled.laws:
        if law.reach and (values := _evaluate(model, law.quantity, draws)) is not None:
            share = np.mean(((values < law.reach[0]) | (values > law.reach[1])).any(axis=1))
            if share > 0.02:
                yield (
                    f"{share:.0%} of the draws of {law.name!r} lie over six sds out in the prior "
                    "that was set or kept for it, where that prior is only approximate. The data "
                    "or the constraints are in conflict with it: choose a wider one."
                )


def _far_rows(constraint: Constraint, values: np.ndarray) -> Iterator[str]:
    misses = np.abs(values.mean(axis=0) - constraint.value) / np.asarray(constraint.scale)
    rounding = 1e-12 * (values.std(axis=0) + np.abs(constraint.value)) / constraint.scale
    row = np.argmax(misses - rounding)
    if misses[row] - rounding[row] > -ndtri(_FALSE_ALARM / 2 / constraint.size):
        yield (
            f"The draws of {constraint.label(row)!r} sit {misses[row]:.3g} scales from its value: "
            "the constraint is in conflict with the rest of the model, and the result is a "
            "compromise that neither supports. Check the value and the scale, and see `conflict`."
        )


def _evaluate(model: Model, quantity: Traced, draws: Arrays) -> np.ndarray | None:
    """At some of the draws, as rows."""
    if not quantity.reads() <= draws.keys():
        return None
    types = model.program.values.types
    layout = Layout(Parameter(x, types[x].shape, True, False) for x in sorted(quantity.reads()))
    chains, length = draws[layout[0].name].shape[:2]
    picked = np.unravel_index(
        np.linspace(0, chains * length - 1, _CHECKED_DRAWS).astype(int), (chains, length)
    )
    rows = np.hstack([draws[p.name][picked].reshape(_CHECKED_DRAWS, -1) for p in layout])
    return Rowwise(_quantity, (quantity, layout), layout.size, quantity.types.size)(rows)


def _quantity(context: tuple[Traced, Layout], row: Array) -> Array:
    quantity, layout = context
    return quantity.given(layout.unravel(row)).ravel()

"""Notice when draws that mix well sit far from what the user stated."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jax import Array
from scipy.special import ndtri

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import ModelError
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.model.program import Arrays, Layout, Parameter
from coarea.model.traced import Traced

_CHECKED_DRAWS, _MAX_EXTENSIONS = 64, 4
# The chance that a constraint which agrees with the rest of the model is reported.
_FALSE_ALARM = 1e-6


def strains(model: Problem, draws: Arrays) -> Iterator[str]:
    """For each soft constraint whose inputs are among the draws."""
    for constraint in model.constraints:
        # Other noise is there to allow outliers, and a free scale grows to meet them.
        if not constraint.is_soft or constraint.has_free_scale or constraint.noise is not None:
            continue
        if (values := _evaluate(model, constraint.quantity, draws)) is not None:
            yield from _far_rows(constraint, values[:, constraint.elements])


def watched(model: Problem) -> set[str]:
    """The names whose draws `extended` needs."""
    laws = (law.quantity.reads() for law in model.laws if law.reach)
    return set().union(*laws, *(constraint.keep for constraint in model.constraints))


def extended(model: Problem, draws: Arrays) -> Problem | None:
    """With a wider estimate of each law that the draws have left; None if they have left none."""
    result = model
    for law in model.laws:
        if not (law.reach and law.extend) or (x := _evaluate(model, law.quantity, draws)) is None:
            continue
        if np.mean(((x < law.reach[0]) | (x > law.reach[1])).any(axis=1)) > 0.01:
            if model.extensions == _MAX_EXTENSIONS:
                raise ModelError(
                    f"The data or the constraints pull {law.name!r} ever further from the prior "
                    "that was set or kept for it. Choose a wider one."
                )
            with one_blas_thread(), np.errstate(all="ignore"):
                result = law.extend(result, x)
    return None if result is model else replace(result, extensions=model.extensions + 1)


def _far_rows(constraint: Constraint, values: np.ndarray) -> Iterator[str]:
    misses = np.abs(values.mean(axis=0) - constraint.value) / np.asarray(constraint.scale)
    rounding = 1e-12 * (values.std(axis=0) + np.abs(constraint.value)) / constraint.scale
    # Draws that scatter by more than the scale show the projection's error, which is no conflict.
    rounding += 5 * np.maximum(values.std(axis=0) / constraint.scale - 2, 0)
    row = np.argmax(misses - rounding)
    if misses[row] - rounding[row] > -ndtri(_FALSE_ALARM / 2 / constraint.size):
        yield (
            f"The draws of {constraint.label(row)!r} sit {misses[row]:.3g} scales from its value: "
            "the constraint is in conflict with the rest of the model, and the result is a "
            "compromise that neither supports. Check the value and the scale, and see `conflict`."
        )


def _evaluate(model: Problem, quantity: Traced, draws: Arrays) -> np.ndarray | None:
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

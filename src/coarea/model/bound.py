"""One inequality, checked as it is stated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from coarea.errors import InfeasibleError, ModelError
from coarea.model.constraint import Constraint, state_constraint
from coarea.model.labels import aligned
from coarea.model.program import Program
from coarea.model.quantity import Quantity, check_broadcast, real_array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bound:
    """lower ≤ quantity ≤ upper, flattened to the rows that have a finite limit."""

    rows: Constraint
    """Its value is zero, so its residual is the quantity."""
    lower: np.ndarray
    upper: np.ndarray

    @property
    def name(self) -> str:
        return self.rows.name

    @property
    def kind(self) -> str:
        """Its limits in words."""
        sides = (("at least", np.unique(self.lower)), ("at most", np.unique(self.upper)))
        if any(len(x) > 1 for _, x in sides):
            return "within limits"
        return " and ".join(f"{words} {x[0]:.6g}" for words, x in sides if np.isfinite(x[0]))

    def holds(self, values: Mapping[str, Any]) -> Any:
        quantity = self.rows.residual(dict(values))
        return ((self.lower <= quantity) & (quantity <= self.upper)).all()


def state_bound(
    program: Program, quantity: Quantity, lower: Any, upper: Any, name: str
) -> tuple[Bound, ...]:
    """Check a user's bound. One whose limits are all infinite gives none."""
    if lower is None and upper is None:
        raise ModelError(f"The bound on {name!r} has no limit: give `lower`, `upper` or both.")
    (whole,) = state_constraint(program, quantity, 0.0, None, None, "conditional", (), name)

    def rows(numbers: Any, side: str, default: float) -> np.ndarray:
        what = f"The {side} limit of {name!r}"
        if isinstance(numbers, str) or callable(numbers):
            raise ModelError(
                f"{what} must be a number or an array. For a limit that depends on parameters, "
                'bound the difference, as in .bound(lambda p: p["a"] - p["b"], lower=0).'
            )
        if numbers is None or isinstance(numbers, list | tuple):
            numbers = jax.tree.map(
                lambda x: default if x is None else x, numbers, is_leaf=lambda x: x is None
            )
        array = real_array(aligned(numbers, program, quantity, whole.shape, what), what)
        if np.isnan(array).any():
            raise ModelError(f"{what} is NaN. Where there is no limit, make it {default}.")
        check_broadcast(array.shape, whole.shape, what)
        return np.broadcast_to(array, whole.shape).flatten()

    lower, upper = rows(lower, "lower", -np.inf), rows(upper, "upper", np.inf)
    for row in np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf)):
        raise InfeasibleError(
            f"No value of {whole.label(row)!r} is at least {lower[row]:g} and at most "
            f"{upper[row]:g}, so the region is empty.",
            [name],
        )
    (kept,) = np.nonzero(np.isfinite(lower) | np.isfinite(upper))
    return (Bound(whole.part(kept), lower[kept], upper[kept]),) if len(kept) else ()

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
        """All that decides the distribution, apart from the quantity itself."""
        sides = (("at least", self.lower), ("at most", self.upper))
        finite = ((words, x[np.isfinite(x)]) for words, x in sides)
        return " and ".join(
            f"{words} {' to '.join(dict.fromkeys(f'{end:.6g}' for end in (x.min(), x.max())))}"
            for words, x in finite
            if len(x)
        )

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
        numbers = default if numbers is None else numbers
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

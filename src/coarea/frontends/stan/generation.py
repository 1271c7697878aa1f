"""Draw the generated quantities, through stanli."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from coarea.frontends.stan.reference import Reference, StanliError
from coarea.model.program import Arrays

_TRIALS = 8


class Generator:
    """stanli's optimised graph is fast, but has been wrong, so its interpreter checks it."""

    def __init__(self, optimised: Reference, names: list[str], integers: set[str]) -> None:
        self._optimised, self._integers = optimised, integers
        self.columns = optimised.columns(names)

    @cached_property
    def _interpreted(self) -> Reference:
        """Or the optimised one again, if the interpreter fails at the points that stanli tries."""
        interpreted = replace(self._optimised, is_interpreted=True)
        try:
            interpreted.columns([*self.columns])
        except StanliError:
            return self._optimised
        return interpreted

    def __call__(self, points: np.ndarray, seed: np.random.SeedSequence) -> Arrays:
        """`points` is (chains, draws, coordinates)."""
        stan = self._optimised if self._agree(points) else self._interpreted
        drawn = stan.generate(points, self.columns, seed.generate_state(len(points)))
        is_int = {name for name in self._integers & drawn.keys() if np.isfinite(drawn[name]).all()}
        return {name: x.astype(int) if name in is_int else x for name, x in drawn.items()}

    def _agree(self, points: np.ndarray) -> bool:
        """At a few of the points, with the same random numbers, wherever the interpreter runs."""
        rows = points.reshape(-1, 1, points.shape[-1])
        rows = rows[:: max(len(rows) // _TRIALS, 1)]
        fast, plain = (
            stan.generate(rows, self.columns, np.arange(len(rows)))
            for stan in (self._optimised, self._interpreted)
        )
        return all(
            (np.isclose(fast[name], x, rtol=1e-6, atol=1e-9) | np.isnan(x)).all()
            for name, x in plain.items()
        )

"""Find the points at which a quantity takes given values."""

from dataclasses import replace

import numpy as np

from coarea.geometry.feasible import descend
from coarea.geometry.rank import involved_columns, row_sizes
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.planning.landscape import Landscape

_ROUNDS = 6
# Two roots are one if they are closer than this many widths.
SAME = 1e-4
# The share of a distribution that may lie where the quantity cannot go.
STRAY = 1e-3


class Preimages:
    """Among the points that meet the model's rigid constraints. Call it under `numpy.errstate`."""

    def __init__(self, model: Problem, constraint: Constraint, rng: np.random.Generator) -> None:
        """The rigid `constraint` states the quantity, at a typical value."""
        self._value = constraint.value
        model = replace(model, constraints=(*model.constraints, constraint))
        self.landscape = landscape = Landscape(model, rng)
        self.rows = landscape.density.rows_of(constraint)
        self._held = np.setdiff1d(landscape.rigid, self.rows)
        rows = np.append(self._held, self.rows)
        self._linearise = landscape.probe.linearise(rows)
        self._sizes = row_sizes(landscape.survey.jacobians)[rows]
        self.involved = involved_columns(landscape.survey.jacobians[:, self.rows])
        self.scale = landscape.gaussian.scale

    def values(self, points: np.ndarray) -> np.ndarray:
        return self.landscape.probe.rows(points)[0][:, self.rows] + self._value

    def reach(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One point for each of the values, and whether it was found."""
        points = np.zeros((len(values), len(self.scale)))
        found, spread = np.zeros(len(values), bool), values.std(axis=0) + 1e-300
        for attempt in range(_ROUNDS):
            left = np.flatnonzero(~found)
            if not len(left):
                break
            starts = self._scattered(len(left))
            if attempt % 2 and found.any():
                known = np.flatnonzero(found)[:200]
                distances = np.abs((values[left, None] - values[known]) / spread).sum(axis=2)
                starts = points[known[np.argmin(distances, axis=1)]]
            points[left], found[left] = self._solve(starts, values[left])
        return points, found

    def branches(self, values: np.ndarray, tries: int) -> list[np.ndarray]:
        """For each of the values, the distinct points that so many searches found."""
        points, found = self._solve(self._scattered(len(values) * tries), values.repeat(tries, 0))
        return [
            self._distinct(some[usable])
            for some, usable in zip(
                np.split(points, len(values)), np.split(found, len(values)), strict=True
            )
        ]

    def _scattered(self, count: int) -> np.ndarray:
        rng, gaussian = self.landscape.rng, self.landscape.gaussian
        points = gaussian.draw(rng, count, rng.choice([0.3, 1, 1, 2, 4], count))
        # Where no prior says how far to look, some look over several decades.
        factors = 10 ** np.maximum(rng.uniform(-3, 2, (count, 1)), 0)
        return points * np.where(
            gaussian.loose & ~self.landscape.density.layout.bounded, factors, 1
        )

    def _solve(self, starts: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        levels = np.pad(values - self._value, [(0, 0), (len(self._held), 0)])
        descent = descend(self._linearise, starts, self.scale, 100, 1e-12, levels=levels)
        has_density = np.isfinite(self.landscape.probe.log_density(descent.points)[0])
        # A gradient that overflows makes any residual look small.
        is_near = (np.abs(descent.residuals) < 1e-3 * (self._sizes + np.abs(levels))).all(axis=1)
        return descent.points, descent.feasible & has_density & is_near

    def _distinct(self, points: np.ndarray) -> np.ndarray:
        offsets = ((points[:, None] - points) / self.scale)[..., self.involved]
        return points[~np.tril(np.abs(offsets).max(axis=2) < SAME, -1).any(axis=1)]

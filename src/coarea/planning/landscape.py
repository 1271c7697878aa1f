"""What can be learnt of a model before any sampler is compiled."""

from copy import copy
from functools import cached_property

import numpy as np

from coarea.compilation import Rowwise
from coarea.geometry.feasible import Descent, descend
from coarea.geometry.rank import row_sizes
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.planning.gaussian import Gaussian, fit_gaussian
from coarea.planning.probe import Probe, are_defined
from coarea.planning.rows import RowSurvey
from coarea.target.density import Density


class Landscape:
    """Where a model's mass lies, and which of its rows shape the level set.

    Its methods stray into overflow and NaN and discard them: call them under `numpy.errstate`.
    """

    def __init__(
        self,
        model: Problem,
        rng: np.random.Generator,
        hint: np.ndarray | None = None,
        gaussian: Gaussian | None = None,
    ) -> None:
        """A `gaussian` that was fitted to the same density saves fitting one."""
        self.model, self.rng = model, rng
        self.density = density = Density.of(model)
        self.probe = Probe(density)
        self.gaussian: Gaussian = gaussian or fit_gaussian(self.probe, rng, hint)
        self.survey = RowSurvey(self.probe, self.gaussian, rng)
        constraints = density.constraints
        self.rigid = self.varying_rows([not c.is_soft for c in constraints])
        self.soft = density.rows_where([c.is_soft for c in constraints])
        fixed = self.varying_rows([c.is_soft and not c.has_free_scale for c in constraints])
        self.tight = fixed[row_sizes(self.survey.jacobians)[fixed] > self.survey.scales[0, fixed]]
        self.binding = np.union1d(self.rigid, self.tight)
        other_noise = density.rows_where([c.noise is not None for c in constraints])
        self.yielding = np.intersect1d(self.tight, other_noise)
        """The tight rows whose noise is not normal, so that they may be outliers."""

    def moved(self, density: Density, rng: np.random.Generator) -> "Landscape":
        """The same, for constraints whose values differ a little."""
        other = copy(self)
        other.density, other.probe, other.rng = density, Probe(density), rng
        return other

    @cached_property
    def linear(self) -> np.ndarray:
        """The rows that are provably linear in the coordinates."""
        return self.density.rows_where(list(map(self.density.is_linear, self.density.constraints)))

    def varying_rows(self, by_constraint: list[bool]) -> np.ndarray:
        rows = self.density.rows_where(by_constraint)
        return rows[self.survey.varies[rows]]

    def tighter_than(self, share: float) -> np.ndarray:
        """The rows with a fixed scale that is under this share of their spread."""
        limits = share * row_sizes(self.survey.jacobians)[self.tight]
        return self.tight[self.survey.scales[0, self.tight] < limits]

    def log_penalised(self, points: np.ndarray, ignored: np.ndarray) -> np.ndarray:
        """The log density with the penalty of each soft row that is not `ignored`."""
        rows = np.setdiff1d(self.soft, ignored)
        log_density = self.probe.log_density(points)[0]
        if len(rows):
            residuals, _, scales = self.probe.rows(points)
            log_density = log_density - np.log(scales[:, rows]).sum(axis=1)
            for c in (x for x in self.density.constraints if x.is_soft):
                own = self.density.rows_of(c)
                noise = np.where(np.isin(own, rows), residuals[:, own] / scales[:, own], 0.0)
                log_noise = Rowwise(Constraint.log_noise, c, c.size, 1) if c.noise else c.log_noise
                log_density += log_noise(noise)
        return np.where(np.isnan(log_density), -np.inf, log_density)

    def scatter(
        self, count: int, spreads: tuple[float, ...] = (1.5, 1.0, 3.0, 0.6, 2.0, 6.0, 0.2, 4.0)
    ) -> np.ndarray:
        """Points around the Gaussian, those from its core first."""
        count = self.probe.affordable(count, 8 if self.probe.is_sparse else count // 8)
        if self.probe.is_sparse:
            # Among thousands of coordinates, some lie far out at any spread.
            return self.gaussian.draw(self.rng, count, np.resize(spreads, count) / 4)
        points = self.gaussian.draw(self.rng, count, np.repeat(spreads, count)[:: len(spreads)])
        # Where no prior says how far to look, the last third looks over several decades.
        factors = 10 ** self.rng.uniform(-2, 4, (count // 3, 1))
        points[count - len(factors) :] *= np.where(self.gaussian.loose, factors, 1.0)
        return points

    def far(self, count: int) -> np.ndarray:
        """Points that owe little to the Gaussian, which may have been fitted to one mode of many.

        A quarter lie near the origin, and the rest up to a hundred widths away. Each is the most
        promising of several: the highest, or the one that falls least for its distance. The most
        promising of all comes last, where any even share of the points includes it.
        """
        gaussian, size, n_near = self.gaussian, self.probe.size, count // 4
        # All these evaluations together take about a millisecond.
        tries = int(np.clip(2e4 // self._height_work, 1, 64))
        # An adaptive solver may never return from extreme parameters.
        spreads = np.geomspace(6.0, 6.0 if self.density.has_open_loop else 100.0, count - n_near)
        offsets = spreads[:, None, None] * self.rng.standard_normal((len(spreads), tries, size))
        # Beyond a factor of about 1,000, a bounded parameter is lost against its bound.
        room = np.where(self.density.layout.bounded, 7.0 / gaussian.scale, np.inf)
        offsets, centre = np.clip(offsets, -room, room), gaussian.centres[0]
        near = self.rng.uniform(-2, 2, (n_near, tries, size))
        points = np.vstack([near, centre + gaussian.scale * offsets])
        heights = self.log_penalised(np.vstack([centre, *points]), self.binding)
        scores = (heights[1:] - heights[0]).reshape(count, tries)
        scores[n_near:] /= np.sum(offsets**2, axis=2)
        # Close to the centre, any point falls little.
        scores[n_near:][np.abs(offsets).max(axis=2) < np.minimum(3, room.max())] = -np.inf
        scores = np.nan_to_num(scores, nan=-np.inf)
        order = np.append(np.arange(n_near), n_near + np.argsort(scores[n_near:].max(axis=1)))
        return points[order, scores.argmax(axis=1)[order]]

    def highest(self, count: int) -> np.ndarray:
        """The best of as many points as some 30 ms allow, for a density with many narrow modes."""
        if len(self.binding):  # A height says little until a point is on the set.
            return np.zeros((0, self.probe.size))
        tries = int(np.clip(1e7 // self._height_work, count, 16_000))
        near = self.rng.uniform(-2, 2, (tries, self.probe.size))
        points = np.vstack(
            [near, self.gaussian.draw(self.rng, tries, np.resize([1.0, 3.0], tries))]
        )
        return points[np.argsort(-self.log_penalised(points, self.binding))[:count]]

    def settle(self, points: np.ndarray, scale: np.ndarray) -> tuple[Descent, np.ndarray]:
        """Project on the rigid rows and near the tight ones; say where a chain could start.

        Half of the points leave some or all of the yielding rows unmet.
        """
        points, groups = points.copy(), np.zeros(len(points), int)
        if len(self.yielding):
            kinds = 1 + np.arange(len(points)) % min(len(self.yielding), 8)
            groups = kinds * (self.rng.random(len(points)) < 0.5)
        for group in np.unique(groups) if len(self.tight) else ():
            is_unmet = self.rng.random(len(self.yielding)) < (0.0, 1.0, 0.3)[min(group, 2)]
            both, own = np.setdiff1d(self.binding, self.yielding[is_unmet]), groups == group
            sizes = row_sizes(self.survey.jacobians)[both] if len(both) > self.probe.size else None
            if sizes is not None and not len(self.rigid):
                sizes = self.survey.scales[0, both] * np.median(sizes / self.survey.scales[0, both])
            # A soft constraint need not be met: it may have no solution at all.
            near = descend(self.probe.linearise(both), points[own], scale, 60, sizes=sizes).points
            points[own] = np.where(self._has_density(near)[:, None], near, points[own])
        descent = descend(self.probe.linearise(self.rigid), points, scale)
        return descent, descent.feasible & self._has_density(descent.points)

    def penalised(self, scale: np.ndarray, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Each width, narrowed by the penalties of these rows."""
        if not len(rows):
            return scale
        _, jacobians, scales = self.probe.rows(points[:8])
        precision = ((jacobians[:, rows] / scales[:, rows, None]) ** 2).sum(axis=1)
        return (scale**-2 + np.median(precision, axis=0)) ** -0.5

    @property
    def _height_work(self) -> float:
        """How many numbers it takes to find a point's density, with the loose rows' penalties."""
        has_loose = len(np.setdiff1d(self.soft, self.binding)) > 0
        return self.probe.size + self.density.traced_terms.work + has_loose * self.probe.entries

    def _has_density(self, points: np.ndarray) -> np.ndarray:
        residuals, jacobians, scales = self.probe.rows(points)
        return (
            np.isfinite(self.probe.log_density(points)[0])
            & are_defined(residuals, jacobians, scales)
            & (scales[:, self.soft] > 0).all(axis=1)
        )

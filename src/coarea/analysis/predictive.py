"""Draw the values that a model predicts for its constraints, each held more or less loosely."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import qr

from coarea.errors import ImproperError, ModelError
from coarea.geometry.rank import choose_rows, rank, row_sizes
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.model.program import Values
from coarea.model.traced import Traced, trace
from coarea.planning.landscape import Landscape
from coarea.planning.lifting import shared_method
from coarea.planning.ridges import level_directions
from coarea.planning.stages import judge, reduce, simplified, survey
from coarea.priors.marginal import behind, marginal
from coarea.profiles.plain import affordable_draws, draws_of
from coarea.target.density import join

# In units of a row's size, the scale that frees it.
_FREE = 1e6
_WORK, _MAX_NUMBERS = 1.5e6, 1e6
_MAX_ENTRIES, _MAX_SEARCHED = 2_000_000, 2500


class Sample(NamedTuple):
    residuals: np.ndarray
    scales: np.ndarray
    """As the user gave them: zero if rigid."""
    points: np.ndarray


class Predictive:
    """Rows are those of all constraints, under the conditional measure and without `keep`.

    The reference is the prior. If that is improper it is the posterior without the constraints,
    and if that is too, with as few of their rows as make it proper. Use under `numpy.errstate`.
    """

    def __init__(self, model: Problem, seed: np.random.SeedSequence) -> None:
        self._seed, self.rng = seed, np.random.default_rng(seed.spawn(1)[0])
        self.problems: list[str] = []
        """With any of its runs."""
        plain = tuple(replace(c, keep=(), measure="conditional") for c in model.constraints)
        model = replace(model, constraints=plain)
        inputs = set().union(*(behind(model.program, c) for c in plain))
        self.has_proper_prior = self._take(marginal(model.prior(), inputs, self.rng))
        has_data = model.has_likelihood and bool(model.program.likelihood)
        self.uses_data = has_data and not self.has_proper_prior
        if self.uses_data:
            self._take(marginal(model, inputs, self.rng))

        landscape = self.landscape
        slopes = np.asarray(landscape.survey.jacobians[:4])
        self.sizes = row_sizes(slopes)
        self._slopes = slopes / self.sizes[:, None]
        tightness = np.median(landscape.survey.scales, axis=0) / self.sizes
        self.rigid_scales = 0.01 * tightness[landscape.soft].min(initial=0.01) * self.sizes
        """So much tighter than any soft row that they can stand for rigid."""
        independent = choose_rows(slopes, slopes, landscape.rigid).kept
        self.used = np.isin(np.arange(len(self.sizes)), [*independent, *landscape.soft])
        """Rigid rows that repeat others add nothing."""
        self.given = self._training(self.used)
        """The rows that the reference is conditioned on."""
        self.tested = self.used & ~self.given

    def rank(self, rows: np.ndarray, directions: np.ndarray | None = None) -> int:
        slopes = self._slopes[:, rows] if directions is None else self._slopes[:, rows] @ directions
        return int(rank(slopes, np.ones(slopes.shape[1])).max()) if slopes.size else 0

    def is_confined_by(self, rows: np.ndarray) -> bool:
        return self.rank(rows, self._flat) == self.rank(self.used, self._flat)

    def draw(self, given: np.ndarray, slack: np.ndarray | None = None, effort: float = 1) -> Sample:
        """With these rows as they are stated, and the others widened by `slack`, or left free."""
        model, m = self.model, len(self.sizes)
        constraints: tuple[Constraint, ...] = ()
        if slack is not None or given.any():
            slack = np.where(
                given, 0.0, np.minimum(np.inf if slack is None else slack, _FREE * self.sizes)
            )
            rigid = self.landscape.rigid
            slack[rigid] = np.where(given, self.rigid_scales, slack)[rigid]
            constraints = tuple(filter(None, (self._widened(c, slack) for c in model.constraints)))

        def recorded(free: Values, values: Values) -> jax.Array:
            residuals = [c.residual(values) for c in model.constraints]
            scales = [c.scale_at(values) for c in model.constraints]
            return join([*residuals, *scales, model.program.layout.ravel(free)])

        size = model.program.layout.size
        method = shared_method(m, size)
        count = affordable_draws(
            model, effort * _WORK, 1000, int(np.clip(_MAX_NUMBERS / (m + size), 250, 10_000))
        )
        variant = replace(model, constraints=constraints)
        draws, problems = draws_of(variant, recorded, count, self._seed.spawn(1)[0], method)
        self.problems += problems
        return Sample(*np.hsplit(draws, [m, 2 * m]))

    def noise(self, count: int) -> np.ndarray:
        noise = self.rng.standard_normal((count, len(self.sizes)))
        for c in self.model.constraints:
            if c.is_soft and (law := c.noise_law.value) is not None:
                law = law.expand(c.shape[: len(c.shape) - law.event_dim])
                draws = law.sample(jax.random.key(self.rng.integers(2**31)), (count,))
                noise[:, self.rows_of(c)] = np.reshape(draws, (count, -1))[:, c.elements]
        return noise

    def rows_of(self, constraint: Constraint) -> np.ndarray:
        return self.landscape.density.rows_of(constraint)

    def _take(self, model: Problem) -> bool:
        """Make this the reference. Returns whether it is proper without its constraints."""
        m, n = sum(c.size for c in model.constraints), model.program.layout.size
        if m * n > _MAX_ENTRIES:
            raise ModelError(
                f"`conflict` takes up to {_MAX_ENTRIES:,} equations × coordinates, and the model "
                f"has {m:,} × {n:,}. Ask about fewer constraints at a time."
            )
        self.model, self.landscape = model, survey(model, self.rng)
        self._flat = _level_directions(self.landscape)
        try:
            bare, _ = simplified(replace(model, constraints=()))
            judge(reduce(survey(bare, self.rng), "auto"), may_drift=not model.bounds)
        except ImproperError:
            (loose,) = np.nonzero(self.landscape.gaussian.loose)
            self._flat = np.hstack([self._flat, np.arange(n)[:, None] == loose])
            return False
        if model.bounds:  # They close any way that is level without them.
            self._flat = self._flat[:, :0]
        return not self._flat.size

    def _training(self, rows: np.ndarray) -> np.ndarray:
        """As many rows as there are flat directions: soft ones first, and those well apart."""
        count, chosen = self.rank(rows, self._flat), np.zeros(len(rows), bool)
        if count:
            is_soft = np.isin(np.arange(len(rows)), self.landscape.soft)
            slopes = self._slopes[0] @ self._flat * (rows * (1e-3 + is_soft))[:, None]
            chosen[qr(slopes.T, mode="r", pivoting=True)[1][:count]] = True
        return chosen

    def _widened(self, constraint: Constraint, slack: np.ndarray) -> Constraint | None:
        rows = self.rows_of(constraint)
        if isinstance(constraint.scale, Traced):
            own, extra = constraint.scale, slack[rows].reshape(constraint.shape or 1)
            wider = trace(
                lambda p: jnp.hypot(own(p), extra).reshape(constraint.shape),
                self.model.program.values.types,
                constraint.name,
            )
            return replace(constraint, scale=wider)
        used = self.used[rows]
        scale = np.hypot(0.0 if constraint.scale is None else constraint.scale, slack[rows])
        parts = {"value": constraint.value, "elements": constraint.elements, "scale": scale}
        return replace(constraint, **{x: y[used] for x, y in parts.items()}) if used.any() else None  # type: ignore[arg-type]


def _level_directions(landscape: Landscape) -> np.ndarray:
    probe, gaussian = landscape.probe, landscape.gaussian
    if probe.size > _MAX_SEARCHED:
        return np.zeros((probe.size, 0))
    return level_directions(probe, gaussian, landscape.rng, np.diag(gaussian.scale))

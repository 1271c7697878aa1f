"""The exact old density of a quantity that has as many elements as the coordinates behind it.

It is the sum over the inverse branches of density / abs det J.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.geometry.frame import factor
from coarea.geometry.gram import half_log_gram
from coarea.geometry.jacobian import linearise
from coarea.model.edits import with_run, without_terms
from coarea.model.law import Law
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Values
from coarea.planning.components import far_apart
from coarea.planning.solvers import choose_solver
from coarea.planning.starts import Starts
from coarea.priors.marginal import term_reads
from coarea.priors.preimages import SAME, Preimages
from coarea.target.density import Density

_LEVELS, _TRIES = 256, 32
_MAX_BRANCHES, _MERGING = 16, 0.05
_STARTS_PER_BRANCH, _NEWTON_STEPS = (2, 4, 8, 32), 20


class Square:
    def __init__(self, prior: Problem, preimages: Preimages, points: np.ndarray) -> None:
        """`prior` is the marginal one. `points` are where the new prior puts the quantity."""
        self._prior, self._preimages, self._points = prior, preimages, points
        self._density, self._inside = preimages.landscape.density, preimages.involved
        self.inputs = {x for x, at in prior.program.layout.slices.items() if self._inside[at].any()}
        count = preimages.landscape.probe.affordable(_LEVELS, 1)
        tries = min(_TRIES, 4 * count)
        self._roots = preimages.branches(preimages.values(points[:count]), tries)
        self.n_branches = max(map(len, self._roots))
        starts = Starts(preimages.landscape, points, preimages.scale, 0)
        self._solver = choose_solver(starts, preimages.rows, 0, None)

    @property
    def stands_alone(self) -> bool:
        """Whether its coordinates are independent of all others under the prior."""
        if self._prior.constraints or self._prior.bounds:
            return False
        if self._inside.all():
            return True
        landscape, size = self._preimages.landscape, len(self._inside)
        first, second = (landscape.gaussian.draw(landscape.rng, 16, 1.0) for _ in range(2))
        crossed = np.where(self._inside, first, second), np.where(self._inside, second, first)
        parts = Rowwise(Density.log_terms, self._density, size, size)(
            np.vstack([first, second, *crossed])
        )
        corners = np.array([x.reshape(4, -1) for x in jax.tree.leaves(parts)])
        mixed = corners[:, 0] + corners[:, 1] - corners[:, 2] - corners[:, 3]
        return bool((np.abs(mixed) <= 1e-9 * (1 + np.abs(corners).sum(axis=1))).all())

    def log_jacobian(self, free: Values) -> Array:
        """In the declared parameters, since the bijectors' own terms stay in the density."""
        alone = self._alone(free)
        jacobian = self._solver.jacobian(self._residuals, alone)
        own = self._density.log_terms(alone)[1]
        return half_log_gram(jacobian, self._solver) - sum(own[x] for x in sorted(self.inputs))

    def with_side(self, model: Problem, name: str) -> Problem:
        """With the sign of the Jacobian among its values, if there are folds."""

        def run(free: Values) -> Evaluation:
            evaluation = model.program.run(free)
            jacobian = linearise(self._residuals, lax.stop_gradient(self._alone(free)))[1]
            side = jnp.where(jnp.linalg.det(jacobian[:, self._inside]) < 0, -1.0, 1.0)
            return evaluation._replace(values=evaluation.values | {Law.side(name): side})

        return with_run(model, run) if self.n_branches > 1 else model

    def divided(self, model: Problem, power: float, name: str) -> Problem:
        """`model` over the old density to this power.

        The old terms are taken out and not subtracted, or far in their tails nothing but
        rounding would be left.
        """
        program, layout, anchor = model.program, self._density.layout, self._points[0]
        own = {x for x, read in term_reads(self._prior).items() if read & self.inputs}
        own &= self._prior.log_terms.types[0].keys()
        branches = self._branches(name) if self.n_branches > 1 else None

        def run(free: Values) -> Evaluation:
            frozen = jnp.where(self._inside, anchor, layout.ravel(free))
            rest = program.run(free | layout.unravel(frozen)).terms
            alone = self._density.log_terms(self._alone(free))[0]
            terms = {x: rest[x].sum() + ((1 - power) * alone[x] if power < 1 else 0) for x in own}
            adjustment = self.log_jacobian(free)
            if branches is not None:
                adjustment += branches.log_share(self._alone(free)[self._inside])
            evaluation = without_terms(program.run(free), own)
            terms |= {f"Jacobian of {name}": power * adjustment}
            return evaluation._replace(terms=evaluation.terms | terms)

        # An earlier distribution that is divided out must not come back as a coordinate.
        laws = (replace(x, log_weight=None, reach=None) if x.term in own else x for x in model.laws)
        model = replace(model, laws=tuple(laws))
        return self.with_side(with_run(model, run, proper=program.proper - self.inputs), name)

    def _residuals(self, coordinates: Array) -> Array:
        return self._density.constraints[-1].residual(self._density.values(coordinates))

    def _alone(self, free: Values) -> Array:
        """With all other coordinates held still."""
        return jnp.where(self._inside, self._density.layout.ravel(free), self._points[0])

    def _branches(self, name: str) -> "_Branches":
        """Newton's method is checked against the wider search that found the branches."""
        if self.n_branches > _MAX_BRANCHES or self._inside.sum() > 2:
            raise ModelError(
                f"{name!r} has {self._inside.sum()} elements and at least {self.n_branches} "
                f"inverse branches. The limits are 2 elements and {_MAX_BRANCHES} branches: set "
                "the prior of each element on its own, or choose a branch with bounds."
            )
        scale, roots = self._preimages.scale[self._inside], np.vstack(self._roots)[:, self._inside]
        order, size = far_apart(roots / scale, len(roots)), len(scale)
        firsts = np.array([x[0, self._inside] for x in self._roots if len(x)])
        counts = np.array([len(x) for x in self._roots if len(x)])
        for count in self.n_branches * np.array(_STARTS_PER_BRANCH):
            branches = _Branches(
                self._density,
                self._points[0],
                np.flatnonzero(self._inside),
                roots[order[:count]],
                scale,
            )
            found = Rowwise(_Branches.others, branches, size, count)(firsts)[1].sum(axis=1)
            if np.all(1 + found >= counts):
                return branches
        raise ModelError(
            f"The inverse branches of {name!r} cannot all be followed. Choose one with bounds."
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Branches:
    density: Density
    anchor: np.ndarray
    inside: np.ndarray
    starts: np.ndarray
    scale: np.ndarray

    def log_share(self, point: Array) -> Array:
        """Of the old density of the quantity that comes from this point's branch."""
        roots, counts = self.others(lax.stop_gradient(point))
        level = self._residuals(point)
        roots = jnp.where(counts[:, None], roots, lax.stop_gradient(point))
        # Two steps at a root do not move it, but give its first and second derivatives.
        for _ in range(2):
            roots -= jax.vmap(lambda x: self._newton(x, level))(roots)
        logs = jax.vmap(self._log_branch)(jnp.vstack([point, roots]))
        counts &= jnp.isfinite(logs[1:])
        share = -jax.nn.logsumexp(jnp.where(jnp.append(True, counts), logs - logs[0], -jnp.inf))
        # Where two other branches merge, the slope is infinite, and would throw a trajectory off.
        residuals = jnp.max(jnp.abs(roots[:, None] - roots) / self.scale, axis=2)
        is_pair = counts[:, None] & counts & np.tri(len(roots), k=-1, dtype=bool)
        return jnp.where(jnp.any(is_pair & (residuals < _MERGING)), lax.stop_gradient(share), share)

    def others(self, point: Array) -> tuple[Array, Array]:
        """Where Newton's method leads from each start, and which are new roots."""
        level = self._residuals(point)

        def step(_: int, roots: Array) -> Array:
            moves = jax.vmap(lambda x: self._newton(x, level))(roots)
            reach = 2 * self.scale + 0.5 * jnp.abs(roots - self.starts)
            return roots - moves / jnp.maximum(jnp.max(jnp.abs(moves) / reach, axis=1), 1)[:, None]

        roots = lax.fori_loop(0, _NEWTON_STEPS, step, jnp.asarray(self.starts))
        is_root = jnp.max(jnp.abs(step(0, roots) - roots) / self.scale, axis=1) < 1e-3 * SAME
        known = jnp.vstack([point, jnp.where(is_root[:, None], roots, jnp.nan)])
        is_close = jnp.max(jnp.abs(roots[:, None] - known) / self.scale, axis=2) < SAME
        return roots, is_root & ~jnp.any(is_close & (np.tri(len(roots), len(known)) > 0), axis=1)

    def _whole(self, point: Array) -> Array:
        picks = self.inside[:, None] == jnp.arange(len(self.anchor))
        return jnp.where(picks.any(axis=0), point @ picks, self.anchor)

    def _residuals(self, point: Array) -> Array:
        return self.density.residuals(self._whole(point))

    def _newton(self, point: Array, level: Array) -> Array:
        residuals, jacobian = linearise(self._residuals, point)
        frame = factor(jacobian)
        return frame.solve @ (residuals - level) @ frame.normals

    def _log_branch(self, point: Array) -> Array:
        log_det = half_log_gram(linearise(self._residuals, point)[1])
        return self.density.log_unconstrained(self._whole(point)) - log_det

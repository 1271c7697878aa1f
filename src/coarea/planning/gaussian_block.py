"""Constraints that are linear in a block of parameters which is Gaussian given the others.

Conditioning multiplies the prior of the others by the evidence p(constraint | others), which is
known in closed form here. `keep` divides it out: the target is p(kept) p(block | kept, constraint).
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.compilation import jit
from coarea.errors import InfeasibleError, ModelError
from coarea.geometry.frame import factor
from coarea.geometry.jacobian import linearise
from coarea.geometry.rank import Rows, choose_rows, involved_columns
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Parameter, Values
from coarea.model.traced import trace
from coarea.planning.gaussian import fit_gaussian
from coarea.planning.probe import Probe
from coarea.target.density import Density, join

_NOISE, _TERM = "noise of the linear constraints", "prior given the linear constraints"
_MAX_DENSE_BLOCK = 2000


class NoClosedFormError(ModelError):
    """The constraints are not linear in a Gaussian block."""


class _Gaussian(NamedTuple):
    """block = mean + root⁻ᵀ w for a standard normal w, with precision root rootᵀ."""

    mean: Array
    root: Array
    """A vector if the precision is diagonal."""

    def deviation(self, w: Array) -> Array:
        if self.root.ndim == 1:
            return w / self.root
        return jax.scipy.linalg.solve_triangular(self.root, w, lower=True, trans="T")

    def standardise(self, block: Array) -> Array:
        offset = block - self.mean
        return offset * self.root if self.root.ndim == 1 else offset @ self.root

    @property
    def log_volume(self) -> Array:
        return -jnp.log(self.root if self.root.ndim == 1 else jnp.diag(self.root)).sum()


class GaussianBlock:
    """Finds the block and checks that the closed form holds, or says why it does not."""

    def __init__(
        self, model: Problem, rng: np.random.Generator, given: set[str] | None = None
    ) -> None:
        """For the constraints with `keep`; or for all, with their tilt, if `given` is."""
        self._model, program = model, model.program
        self._is_tilted = given is not None
        self.constraints = tuple(c for c in model.constraints if c.keep or self._is_tilted)
        self._others = tuple(c for c in model.constraints if c not in self.constraints)
        self._kept = given or {name for constraint in self.constraints for name in constraint.keep}
        self._density = replace(Density.of(model.prior()), constraints=self.constraints)
        probe = Probe(self._density, dense=True)
        gaussian = fit_gaussian(probe, rng)
        self._points, self._scale = gaussian.draw(rng, 6, 1.0), gaussian.scale
        self._probe, self._rng = probe, rng

        _, jacobians, scales = probe.rows(self._points)
        self._names = self._parameters_where(involved_columns(jacobians)) - self._kept
        if not self._names:
            raise self._refusal("it depends on no parameter but those that are kept")
        self._grow_block()
        self._inside = program.layout.per_coordinate([x in self._names for x in program.parameters])
        self._check_linear(jacobians, scales)
        self._is_diagonal = self._check_gaussian()
        self._n_noise = len(self._density.rows_where([c.is_soft for c in self.constraints]))
        self._rows = self._independent_rows(jacobians, scales)

    def centred(self) -> Problem:
        """The same parameters, with the constraints' evidence given the kept ones divided out."""
        program = self._model.program

        def run(free: Values) -> Evaluation:
            coordinates = program.layout.ravel(free)
            gaussian = self._gaussian(coordinates)
            _, log_evidence = self._condition(coordinates, gaussian, self._no_noise())
            evaluation = program.run(free)
            return evaluation._replace(terms=evaluation.terms | {_TERM: -log_evidence})

        divided = replace(program, run=trace(run, program.layout.types, "the model"))
        # det G depends on kept parameters alone here, so the two measures are the same.
        plain = tuple(replace(c, keep=(), measure="conditional") for c in self.constraints)
        return replace(self._model, program=divided, constraints=self._others + plain)

    def non_centred(self) -> Problem:
        """The block as a function of standard normals that meets the constraints by itself.

        It has no funnel and no level set: a draw from the unconstrained Gaussian is moved to
        the conditional one (Matheron's rule).
        """
        program, inside = self._model.program, np.flatnonzero(self._inside)
        noise = [Parameter(_NOISE, (self._n_noise,), True, False)] if self._n_noise else []
        standard = [
            p._replace(bounded=False, elementwise=False) if p.name in self._names else p
            for p in program.layout
        ]
        layout = Layout(standard + noise)

        def run(free: Values) -> Evaluation:
            coordinates = program.layout.ravel(free)
            w = join([coordinates[inside], free.get(_NOISE, jnp.zeros(0))])
            gaussian = self._gaussian(coordinates)
            block, log_evidence = self._condition(coordinates, gaussian, w)
            evaluation = program.run(program.layout.unravel(coordinates.at[inside].set(block)))
            log_prior = self._log_block(coordinates, gaussian.mean) + gaussian.log_volume
            if self._is_tilted:
                log_prior += log_evidence
            return evaluation._replace(
                values=evaluation.values | {p.name: free[p.name] for p in noise},
                terms={x: term for x, term in evaluation.terms.items() if x not in self._terms}
                | {_TERM: log_prior - 0.5 * w @ w},
                log_jacobians={
                    x: term for x, term in evaluation.log_jacobians.items() if x not in self._names
                },
            )

        conditioned = replace(program, layout=layout, run=trace(run, layout.types, "the model"))
        return replace(self._model, program=conditioned, constraints=self._others)

    def standardise(self, init: np.ndarray) -> np.ndarray:
        """Carry starting coordinates, with their NaNs, over to `non_centred`."""
        inside = np.flatnonzero(self._inside)
        filled = np.where(np.isnan(init), self._points[0], init)
        w = jit(jax.vmap(lambda x: self._gaussian(x).standardise(x[inside])))(filled)
        init = np.pad(init, [(0, 0), (0, self._n_noise)], constant_values=np.nan)
        init[:, inside] = np.where(np.isnan(init[:, inside]), np.nan, w)
        return init

    def _no_noise(self) -> Array:
        return jnp.zeros(self._inside.sum() + self._n_noise)

    def _log_block(self, coordinates: Array, block: Array) -> Array:
        layout = self._density.layout
        moved = layout.unravel(coordinates.at[np.flatnonzero(self._inside)].set(block))
        # The others stay apart, or the Hessian would carry zero tangents through a covariance.
        free = layout.unravel(coordinates) | {name: moved[name] for name in self._names}
        terms, log_jacobians = self._density.traced_terms(free)
        own = [terms[x] for x in sorted(self._terms)] + [
            log_jacobians[x] for x in sorted(self._names)
        ]
        return sum(map(jnp.sum, own), jnp.zeros(()))

    def _gaussian(self, coordinates: Array) -> _Gaussian:
        origin = jnp.zeros(self._inside.sum())
        gradient = jax.grad(lambda block: self._log_block(coordinates, block))
        if self._is_diagonal:
            slope, curvature = jax.jvp(gradient, (origin,), (origin + 1,))
            return _Gaussian(-slope / curvature, jnp.sqrt(-curvature))
        slope, hessian = linearise(gradient, origin)
        root = jnp.linalg.cholesky(-hessian)
        return _Gaussian(jax.scipy.linalg.cho_solve((root, True), slope), root)

    def _condition(self, coordinates: Array, gaussian: _Gaussian, w: Array) -> tuple[Array, Array]:
        """The block for the nearest w that meets the constraints, and the log density of w = 0."""
        inside, density = np.flatnonzero(self._inside), self._density
        soft = density.rows_where([c.is_soft for c in self.constraints])

        def block(w: Array) -> Array:
            return gaussian.mean + gaussian.deviation(w[: len(inside)])

        def residual(w: Array) -> Array:
            point = coordinates.at[inside].set(block(w))
            noise = density.scales(point)[soft] * w[len(inside) :]
            return self._rows.take(density.residuals(point).at[soft].add(-noise))

        at_mean, rows = linearise(residual, jnp.zeros_like(w))
        frame = factor(rows)
        offset = frame.solve @ at_mean
        log_evidence = -0.5 * offset @ offset - frame.half_log_det
        return block(frame.tangent(w) - offset @ frame.normals), log_evidence

    def _parameters_where(self, mask: np.ndarray) -> set[str]:
        return {name for name, where in self._density.layout.slices.items() if mask[where].any()}

    def _grow_block(self) -> None:
        """Take in every parameter, short of the kept ones, that the block's prior depends on."""
        program = self._model.program
        reads = {
            name: program.run.select(lambda run, name=name: run.terms[name]).reads()  # type: ignore[misc]
            for name in program.run.types.terms.keys() - program.likelihood
        }
        while True:
            self._terms = {
                name
                for name, read in reads.items()
                if name in self._names or (name not in program.parameters and read & self._names)
            }
            inside = program.layout.per_coordinate([x in self._names for x in program.parameters])
            nudged = self._points + inside * self._scale * self._rng.standard_normal(len(inside))
            change = self._gradients(nudged) - self._gradients(self._points)
            coupled = self._parameters_where((np.abs(change) * self._scale > 1e-9).any(axis=0))
            behind = program.parameters_behind(self._names)
            if not (added := (coupled | behind) - self._kept - self._names):
                break
            self._names |= added
        for name in sorted(self._kept):
            if reads.get(name, set()) & self._names:
                raise self._refusal(f"the prior of {name!r} depends on the effects themselves")

    def _gradients(self, points: np.ndarray) -> np.ndarray:
        """Of the block's own prior terms."""
        program = self._model.program
        own = program.run.select(
            lambda run: (
                {x: run.terms[x] for x in self._terms},
                {x: run.log_jacobians[x] for x in self._names},
            )
        )
        return Probe(replace(self._density, traced_terms=own, constraints=())).log_density(points)[
            1
        ]

    def _check_linear(self, jacobians: np.ndarray, scales: np.ndarray) -> None:
        if any(constraint.noise is not None for constraint in self.constraints):
            raise self._refusal("its noise is not the standard normal")
        for spread in (1.0, 30.0):
            _, moved, moved_scales = self._probe.rows(self._points + self._nudges(spread))
            before, after = (x * self._scale * self._inside for x in (jacobians, moved))
            if not _agree(before, after, axis=2).all():
                raise self._refusal(f"it is not linear in {self._listed(self._names)}")
            if not _agree(scales, moved_scales, axis=()).all():
                raise self._refusal("its scale depends on a parameter that is not kept")

    def _check_gaussian(self) -> bool:
        """Returns whether the precision is diagonal."""
        first, second = self._nudges(1.0), self._nudges(30.0)
        steps = np.stack([0 * first, first, second, first + second])
        slopes = self._gradients((self._points + steps).reshape(-1, len(self._scale)))
        base, *moved = slopes.reshape(steps.shape) * self._scale * self._inside
        by_first, by_second, by_both = (x - base for x in moved)
        is_linear = _agree(by_first + by_second, by_both, axis=1) & np.isfinite(by_both)
        is_curved = (by_first != 0) | ~self._inside
        if faulty := self._parameters_where(~(is_linear & is_curved).all(axis=0)):
            raise self._refusal(f"the prior of {self._listed(faulty)} is not Gaussian given those")
        crossed = by_first * second / self._scale, by_second * first / self._scale
        is_diagonal = bool(_agree(*crossed, axis=1).all())
        if not is_diagonal:
            if self._inside.sum() > _MAX_DENSE_BLOCK:
                raise self._refusal(f"over {_MAX_DENSE_BLOCK} of its effects are correlated")
            unit = np.eye(len(self._scale))[self._inside] * self._scale
            columns = self._gradients(self._points[0] + unit) * self._scale - base[0]
            precision = -columns[:, self._inside]
            precision /= np.sqrt(np.abs(np.outer(np.diag(precision), np.diag(precision))))
            if not np.linalg.eigvalsh(precision).min() > 1e-10:
                raise self._refusal(f"the prior of {self._listed(self._names)} is improper")
        return is_diagonal

    def _independent_rows(self, jacobians: np.ndarray, scales: np.ndarray) -> Rows:
        rigid = self._density.rows_where([not c.is_soft for c in self.constraints])
        slopes = jacobians * self._scale * self._inside
        rows = choose_rows(slopes, slopes, rigid)
        if rows.redundancy is not None or not slopes[:, rigid].any(axis=2).all():
            raise self._refusal("some of its rows restrict the kept parameters themselves")
        if len(rows.kept) < len(rigid):
            residuals = self._probe.rows(self._points[:1])[0][0, rigid]
            misses = residuals - slopes[0, rigid] @ np.linalg.lstsq(slopes[0, rigid], residuals)[0]
            if np.abs(misses).max() > 1e-8 * np.abs(residuals).max():
                worst = self._density.row_label(rigid[np.argmax(np.abs(misses))])
                raise InfeasibleError(
                    f"The rows of {worst!r} contradict each other: the smallest residual is "
                    f"{np.abs(misses).max():.3g}. Correct the values.",
                    self._density.names_of(rigid),
                )
        return Rows(
            tuple(sorted({*rows.kept, *np.setdiff1d(range(scales.shape[1]), rigid).tolist()}))
        )

    def _nudges(self, spread: float) -> np.ndarray:
        return spread * self._inside * self._scale * self._rng.standard_normal(self._points.shape)

    @staticmethod
    def _listed(names: set[str]) -> str:
        return ", ".join(map(repr, sorted(names)))

    def _refusal(self, reason: str) -> ModelError:
        return NoClosedFormError(
            f"`keep` cannot hold {self._listed(self._kept)} fixed under "
            f"{self._listed({c.name for c in self.constraints})}: {reason}. To keep more than one "
            "number, it needs a quantity that is linear in parameters which are Gaussian given the "
            "kept ones. Add their other hyperparameters to `keep`, or keep a single scalar."
        )


def _agree(first: np.ndarray, second: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    return np.abs(first - second) <= 1e-8 * np.abs(first).max(axis=axis, keepdims=True)

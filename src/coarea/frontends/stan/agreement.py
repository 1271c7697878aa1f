"""Compare the translated log density with Stan's, and refuse the program if they differ."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from coarea import xla
from coarea.compilation import QUICK, jit, on_cpu
from coarea.errors import ModelError
from coarea.frontends.stan.reference import Reference
from coarea.model.program import Program, Values
from coarea.model.traced import Traced

_POINTS = 6
_ATTEMPTS = 120
_RANGES = ((-0.1, 0.1), (-0.5, 0.5), (-1, 1), (-2, 2), (-0.25, 0.25), (-1.5, 1.5))
# Only if too few of those have any density, as where the bounds of a support are not declared.
_OTHER_RANGES = ((0, 1), (-2, 2), (1, 3), (-5, 5), (-1, 0), (-15, 15), (0, 10), (-200, 200))
# The comparison runs a few times only, so all that counts is how soon it compiles.
_QUICK: Any = QUICK | {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}


class _Both(NamedTuple):
    """The two results at one point, with gradients in coarea's coordinates."""

    value: float
    stan_value: float
    gradient: np.ndarray
    stan_gradient: np.ndarray
    undefined: list[str]
    """The terms that are not finite."""


class Comparison:
    def __init__(
        self,
        program: Program,
        reference: Reference,
        to_stan: Callable[[Values, Values], Any],
        shared: frozenset[str],
    ) -> None:
        """`to_stan` maps coordinates and values to Stan's; `shared` keep their bijector there."""
        self._program, self._reference, layout = program, reference, program.layout

        def evaluate(run: Traced, point: Any, stan_gradient: Any) -> Any:
            def log_density(point: Any) -> Any:
                result = run(layout.unravel(point))
                terms = jax.tree.map(jnp.sum, result.terms)
                log_jacobians = [jnp.sum(result.log_jacobians[name]) for name in sorted(shared)]
                return sum([*terms.values(), *log_jacobians], jnp.zeros(())), terms

            def coordinates(point: Any) -> Any:
                free = layout.unravel(point)
                return to_stan(free, run.select(lambda x: {n: x.values[n] for n in free})(free))

            (value, terms), gradient = jax.value_and_grad(log_density, has_aux=True)(point)
            theirs, pull_back = jax.vjp(coordinates, point)
            return theirs, value, gradient, pull_back(stan_gradient)[0], terms

        self._run = on_cpu(program.run.select(lambda x: x._replace(normals={}, subjects={})))
        examples = on_cpu((np.zeros(layout.size), np.zeros(reference.size)))
        self._executable = xla.build(jit(evaluate).lower(self._run, *examples), _QUICK)

    def _at(self, point: np.ndarray) -> _Both:
        theirs = self._executable(self._run, point, np.zeros(self._reference.size))[0]
        stan_value, stan_gradient = self._reference.log_density(np.asarray(theirs))
        _, value, *gradients, terms = jax.device_get(
            self._executable(self._run, point, stan_gradient)
        )
        undefined = [name for name, term in terms.items() if not np.isfinite(term)]
        return _Both(value, stan_value, gradients[0], gradients[1], undefined)

    @np.errstate(all="ignore")
    def confirm(self, tolerance: float) -> None:
        rng, sources = np.random.default_rng(0), self._program.sources
        values, undefined = [], Counter[str]()
        for attempt in range(_ATTEMPTS):
            ranges = _RANGES if attempt < _ATTEMPTS // 2 else _OTHER_RANGES
            low, high = ranges[attempt % len(ranges)]
            point = rng.uniform(low, high, self._program.layout.size)
            both = self._at(point)
            undefined.update(sources[name] for name in both.undefined)
            if self._is_defined(both):
                self._compare_gradients(point, both, tolerance)
                values.append((both.value, both.stan_value))
            if len(values) == _POINTS:
                break
        if not values:
            where = max(undefined, key=undefined.__getitem__, default=self._reference.name)
            odd = [
                repr(name) for name, x in self._reference.data.items() if not np.isfinite(x).all()
            ]
            hint = f" The data have NaN or infinite values in {', '.join(odd)}." * bool(odd)
            raise ModelError(
                f"{where}: the log density or its gradient is not finite at any of {_ATTEMPTS} "
                "random points, in Stan as in coarea. Check the data and the arguments of the "
                f"statement, and declare each parameter with the bounds of its support.{hint}"
            )
        ours, stans = np.array(sorted(values, key=lambda pair: abs(pair[1]))).T
        gaps = abs((ours - ours[0]) - (stans - stans[0]))
        if (gaps > 1e-2 * tolerance * (1 + abs(ours) + abs(stans) + abs(ours[0]))).any():
            raise self._mismatch(f"Between two points, their changes differ by {gaps.max():.3g}")

    def _is_defined(self, both: _Both) -> bool:
        is_ours = np.isfinite(both.value) and np.isfinite(both.gradient).all()
        is_stans = np.isfinite(both.stan_value) and np.isfinite(both.stan_gradient).all()
        if is_stans and not is_ours:
            lines = [f"The term at {self._program.sources[name]}" for name in both.undefined]
            raise self._mismatch(f"{[*lines, 'Its gradient'][0]} is undefined where Stan's is not")
        if is_ours and not np.isfinite(both.stan_value):
            raise self._mismatch("Stan rejects a point that coarea accepts")
        return bool(is_ours and is_stans)

    def _compare_gradients(self, point: np.ndarray, both: _Both, tolerance: float) -> None:
        ours, stans = both.gradient, both.stan_gradient
        allowed = tolerance * (abs(stans) + 1e-3 * abs(stans).max() + 1e-3)
        if (abs(ours - stans) > allowed).any():
            # An ill-conditioned gradient differs from itself, a rounding error away.
            nearby = [self._at(point * (1 + step)).stan_gradient for step in (-1e-13, 1e-13, 1e-12)]
            allowed = allowed + 30 * np.nan_to_num(abs(np.array(nearby) - stans)).max(axis=0)
        worst = (abs(ours - stans) / allowed).argmax()
        if abs(ours - stans)[worst] > allowed[worst]:
            raise self._mismatch(
                f"Its slope in {self._program.layout.label(worst)} is {ours[worst]:.9g}, and "
                f"Stan's is {stans[worst]:.9g}"
            )

    def _mismatch(self, how: str) -> ModelError:
        return ModelError(
            f"{self._reference.name}: coarea's log density does not match Stan's, so it refuses "
            f"the program. {how}. Please report this, with the program."
        )

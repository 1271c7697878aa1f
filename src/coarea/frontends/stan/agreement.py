"""Compare the translated program with Stan's: its log density, gradient and derived quantities."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from coarea import xla
from coarea.compilation import QUICK, jit, on_cpu
from coarea.errors import ModelError
from coarea.frontends.stan.library.accuracy import FAR_TAIL
from coarea.frontends.stan.reference import Reference
from coarea.frontends.stan.terms import LEAST_TAIL
from coarea.model.program import Arrays, Program, Values
from coarea.model.traced import Traced
from coarea.model.walls import find_walls

_POINTS = 6
_ATTEMPTS = 120
_RANGES = ((-0.1, 0.1), (-0.5, 0.5), (-1, 1), (-2, 2), (-0.25, 0.25), (-1.5, 1.5))
# Only if too few of those have any density, as where the bounds of a support are not declared.
_OTHER_RANGES = ((0, 1), (-2, 2), (1, 3), (-5, 5), (-1, 0), (-15, 15), (0, 10), (-200, 200))
# A change in the log density that no number of draws would show.
_NEGLIGIBLE = 1e-3
# The comparison runs a few times only, so all that counts is how soon it compiles.
_QUICK: Any = QUICK | {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}


class _Results(NamedTuple):
    value: float
    gradient: np.ndarray
    """In coarea's coordinates."""
    derived: Arrays

    @property
    def is_defined(self) -> bool:
        return bool(np.isfinite(self.value))


class _Both(NamedTuple):
    point: np.ndarray
    ours: _Results
    stans: _Results
    undefined: list[str]
    """The terms that are not finite."""
    is_extreme: bool
    """Whether the point is so far in a tail, or so near a bound, that Stan may be inexact."""


class Comparison:
    def __init__(
        self,
        program: Program,
        reference: Reference,
        to_stan: Callable[[Values, Values], Any],
        shared: frozenset[str],
        tolerance: float,
    ) -> None:
        """`to_stan` maps coordinates and values to Stan's; `shared` keep their bijector there."""
        self._program, self._reference, layout = program, reference, program.layout
        self._tolerance, self._columns = tolerance, reference.columns(program.derived)

        def evaluate(run: Traced, point: Any, stan_gradient: Any) -> Any:
            def log_density(point: Any) -> Any:
                result = run(layout.unravel(point))
                terms = jax.tree.map(jnp.sum, result.terms)
                log_jacobians = [jnp.sum(result.log_jacobians[name]) for name in sorted(shared)]
                derived = {name: result.values[name] for name in (*program.derived, LEAST_TAIL)}
                return sum([*terms.values(), *log_jacobians], jnp.zeros(())), (terms, derived)

            def coordinates(point: Any) -> Any:
                free = layout.unravel(point)
                return to_stan(free, run.select(lambda x: {n: x.values[n] for n in free})(free))

            (value, rest), gradient = jax.value_and_grad(log_density, has_aux=True)(point)
            theirs, pull_back = jax.vjp(coordinates, point)
            return theirs, value, gradient, pull_back(stan_gradient)[0], *rest

        self._run = on_cpu(program.run.select(lambda x: x._replace(normals={}, subjects={})))
        examples = on_cpu((np.zeros(layout.size), np.zeros(reference.size)))
        self._executable = xla.build(jit(evaluate).lower(self._run, *examples), _QUICK)

    @np.errstate(all="ignore")
    def confirm(self) -> None:
        """Refuse the program if it differs from Stan's at random points, or has no density."""
        rng, sources = np.random.default_rng(0), self._program.sources
        usable: list[_Both] = []
        undefined, has_density = Counter[str](), False
        for attempt in range(_ATTEMPTS):
            ranges = _RANGES if attempt < _ATTEMPTS // 2 else _OTHER_RANGES
            low, high = ranges[attempt % len(ranges)]
            both = self._at(rng.uniform(low, high, self._program.layout.size))
            undefined.update(both.undefined)
            if difference := self._difference(both) or self._in_gradients(both):
                raise self._mismatch(difference)
            if both.ours.is_defined and np.isfinite(both.ours.gradient).all():
                has_density = True
                usable += [both] * both.stans.is_defined
            if len(usable) == _POINTS:
                break
        if not (has_density or self._is_walled_off(undefined)):
            where = sources[undefined.most_common(1)[0][0]] if undefined else self._reference.name
            odd = [
                repr(name) for name, x in self._reference.data.items() if not np.isfinite(x).all()
            ]
            hint = f" The data have NaN or infinite values in {', '.join(odd)}." * bool(odd)
            raise ModelError(
                f"{where}: the log density or its gradient is not finite at any of {_ATTEMPTS} "
                "random points, in Stan as in coarea. Check the data and the arguments of the "
                f"statement, and declare each parameter with the bounds of its support.{hint}"
            )
        if difference := self._in_changes(usable, 0.0):
            raise self._mismatch(difference)

    @np.errstate(all="ignore")
    def verify(self, points: Iterable[np.ndarray]) -> list[str]:
        """A warning if it differs from Stan's at these draws.

        Gradients are left out: they cannot bias a draw, and near a mode they are mostly rounding.
        """
        results = [self._at(point) for point in points if np.isfinite(point).all()]
        usable = [x for x in results if x.ours.is_defined and x.stans.is_defined]
        difference = next(filter(None, map(self._difference, results)), None)
        if not (difference := difference or self._in_changes(usable, _NEGLIGIBLE)):
            return []
        return [
            f"{self._reference.name}: at the draws, coarea's translation does not match Stan's, so "
            f"they may not be from Stan's posterior. {difference}. Please report this, with the "
            "program."
        ]

    def _is_walled_off(self, undefined: Counter[str]) -> bool:
        """Whether limits may be all that kept the points out. The draws are compared later."""
        walled = {wall.term for wall in find_walls(self._program.run.inlined(), undefined)}
        is_whole = not any(np.isnan(x).any() for x in self._reference.data.values())
        never = {name for name, count in undefined.items() if count == _ATTEMPTS}
        return is_whole and bool(walled) and never <= walled

    def _at(self, point: np.ndarray) -> _Both:
        theirs = np.asarray(self._executable(self._run, point, np.zeros(self._reference.size))[0])
        stan_value, stan_gradient = self._reference.log_density(theirs)
        _, value, gradient, pulled_back, terms, derived = jax.device_get(
            self._executable(self._run, point, stan_gradient)
        )
        stans = self._reference.outputs(theirs, self._columns) or derived
        distance = abs(point[self._program.layout.bounded]).max(initial=0)
        return _Both(
            point,
            _Results(value, gradient, derived),
            _Results(stan_value, pulled_back, stans),
            [name for name, term in terms.items() if not np.isfinite(term)],
            min(-distance, derived.pop(LEAST_TAIL)) < FAR_TAIL,
        )

    def _nearby(self, both: _Both) -> list[_Both]:
        """Points a rounding error away. An ill-conditioned result differs from itself there."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, len(both.point)))
        steps = signs * np.array([1e-13, 1e-13, 1e-12])[:, None] * (abs(both.point) + 1e-3)
        return [self._at(both.point + step) for step in (*steps, *-steps)]

    def _noise(self, both: _Both, part: Callable[[_Results], Any]) -> Any:
        nearby = self._nearby(both)
        changes = [_distances(part(x.ours), part(both.ours)) for x in nearby]
        changes += [_distances(part(x.stans), part(both.stans)) for x in nearby]
        return 30 * np.max(changes, axis=0)

    def _excess(self, both: _Both, part: Callable[[_Results], Any], allowed: Any) -> Any:
        """The index at which the two results differ most, if they do by more than rounding."""
        distances = _distances(part(both.ours), part(both.stans))
        if both.is_extreme or (distances <= allowed).all():
            return None
        ratios = np.nan_to_num(distances / (allowed + self._noise(both, part)))
        return np.unravel_index(ratios.argmax(), ratios.shape) if ratios.max() > 1 else None

    def _difference(self, both: _Both) -> str | None:
        """In whether the point has a density, or else in a derived quantity."""
        ours, stans = both.ours, both.stans
        if ours.is_defined != stans.is_defined:
            if both.is_extreme or any(
                x.ours.is_defined == x.stans.is_defined for x in self._nearby(both)
            ):
                return None
            if ours.is_defined:
                return "Stan rejects a point that coarea accepts"
            lines = [f"The term at {self._program.sources[name]}" for name in both.undefined]
            return f"{[*lines, 'Its density'][0]} is undefined where Stan's is not"
        for name in self._columns if ours.is_defined else ():
            sizes = np.nan_to_num(abs(stans.derived[name]), posinf=0.0)
            allowed = self._tolerance * (sizes + 0.1 * sizes.max() + 1e-3)
            worst = self._excess(both, lambda x, name=name: x.derived[name], allowed)  # type: ignore[misc]
            if worst is not None:
                label = f"{name}{[int(i) + 1 for i in worst] or ''}"
                value, stans_value = ours.derived[name][worst], stans.derived[name][worst]
                return f"Its {label} is {value:.9g}, and Stan's is {stans_value:.9g}"
        return None

    def _in_gradients(self, both: _Both) -> str | None:
        ours, stans = both.ours.gradient, both.stans.gradient
        if not (both.ours.is_defined and both.stans.is_defined and np.isfinite(stans).all()):
            return None
        allowed = self._tolerance * (abs(stans) + 1e-3 * abs(stans).max() + 1e-3)
        if (worst := self._excess(both, lambda x: x.gradient, allowed)) is None:
            return None
        return (
            f"Its slope in {self._program.layout.label(worst[0])} is {ours[worst]:.9g}, and "
            f"Stan's is {stans[worst]:.9g}"
        )

    def _in_changes(self, results: list[_Both], floor: float) -> str | None:
        """Stan drops constants from the log density, so only its changes can be compared."""
        ordered = sorted((x for x in results if not x.is_extreme), key=lambda x: abs(x.stans.value))
        for both in ordered[1:]:
            first = ordered[0]
            distance = abs(
                both.ours.value - both.stans.value - first.ours.value + first.stans.value
            )
            size = 1 + abs(both.ours.value) + abs(both.stans.value) + abs(first.ours.value)
            excess = distance - floor - 1e-2 * self._tolerance * size
            if excess > 0 and excess > sum(
                self._noise(x, lambda x: x.value) for x in (first, both)
            ):
                return f"Between two points, their log densities' changes differ by {distance:.3g}"
        return None

    def _mismatch(self, how: str) -> ModelError:
        return ModelError(
            f"{self._reference.name}: coarea's translation does not match Stan's, so it refuses "
            f"the program. {how}. Please report this, with the program."
        )


def _distances(x: Any, y: Any) -> Any:
    """NaN is at no distance from NaN, and infinitely far from any number."""
    is_same, distances = (x == y) | (np.isnan(x) & np.isnan(y)), abs(x - y)
    return np.where(is_same, 0.0, np.where(np.isnan(distances), np.inf, distances))

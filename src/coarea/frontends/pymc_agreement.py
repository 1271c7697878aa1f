"""Check the JAX form of a PyMC model against PyTensor's own evaluation of it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.sharedvar import TensorSharedVariable

from coarea.compilation import compiled
from coarea.errors import ModelError
from coarea.frontends.pytensor import GRAPHS
from coarea.model.program import Arrays, Program
from coarea.model.traced import Traced

_POINTS = 2
_TOLERANCE = 1e-5
_NEAR_BOUND = 16
"""The unconstrained coordinate beyond which PyTensor's distance from a bound loses its digits."""
# PyMC makes the class of a `CustomDist` on the fly, which puts it in `abc`.
_LIBRARIES = ("pymc", "pytensor", "abc")


def is_unusual(model: Any) -> bool:
    """Whether it has a loop, or an operation from neither PyTensor nor PyMC.

    The check takes a compilation, so the library's plain operations are left to the tests.
    """

    def operations(outputs: list[Any]) -> Any:
        for op in (x.owner.op for x in ancestors(outputs) if x.owner):
            yield getattr(op, "scalar_op", None) or getattr(op, "core_op", op)
            if isinstance(op, HasInnerGraph):
                yield from operations(op.inner_outputs)

    stated = [*model.basic_RVs, *model.potentials, *model.deterministics]
    return any(
        isinstance(op, Scan) or type(op).__module__.partition(".")[0] not in _LIBRARIES
        for op in operations(stated)
    )


class Agreement:
    """Compares a program's terms and values with PyTensor's, for the data as they are now."""

    def __init__(
        self, program: Program, inputs: list[Any], outputs: dict[tuple[str, str], Any]
    ) -> None:
        """`outputs` are PyTensor's terms and values, by role and name, in terms of `inputs`."""
        self._program, self._keys, results = program, list(outputs), list(outputs.values())
        data: dict[Any, Any] = {
            x: pt.constant(np.array(x.get_value()))
            for x in ancestors(results)
            if isinstance(x, TensorSharedVariable)
        }
        results = clone_replace(results, data, rebuild_strict=False)
        self._function: Any = None
        with _in_python():
            mode = Mode(linker="py", optimizer="None")
            self._function = pytensor.function(inputs, results, mode, on_unused_input="ignore")

    def confirm(self) -> None:
        """Refuse the model if the two differ at random points."""
        points = np.random.default_rng(0).uniform(-1, 1, (_POINTS, self._program.layout.size))
        for difference in filter(None, map(self._difference, points)):
            raise ModelError(difference)

    def verify(self, draws: Arrays) -> list[str]:
        """A warning if the two differ at the last draw of some chains."""
        layout = self._program.layout
        for chain in range(min(_POINTS, len(draws[layout[0].name]))):
            free = self._program.unconstrain({name: x[chain, -1] for name, x in draws.items()})
            point = np.asarray(layout.ravel(free))
            is_near_bound = (abs(point[layout.bounded]) > _NEAR_BOUND).any()
            if not is_near_bound and (difference := self._difference(point)):
                return [f"The draws may not be from the PyMC model's posterior. {difference}"]
        return []

    def _difference(self, point: np.ndarray) -> str | None:
        if not (expected := self._evaluate(point)):
            return None
        run, free = self._program.run, self._program.layout.unravel(point)
        found = compiled(Traced.__call__, run, free)(run, free)
        for (role, name), wanted in expected.items():
            miss = _largest_difference(getattr(found, role)[name], wanted)
            if miss > _TOLERANCE * (1 + _largest_difference(wanted, 0.0)):
                # An ill-conditioned result, as of a chaotic map, differs as much from itself.
                nearby = self._evaluate(point + 1e-12 * (1 + abs(point))).get((role, name))
                if nearby is not None and miss > 30 * _largest_difference(nearby, wanted):
                    return (
                        f"The {'log density' if role == 'terms' else 'value'} of {name!r} differs "
                        f"by {miss:.3g} between PyTensor and its JAX form. Look for an operation "
                        "whose `jax_funcify` does not compute what its `perform` does."
                    )
        return None

    def _evaluate(self, point: np.ndarray) -> dict[tuple[str, str], Any]:
        """PyTensor's results; none if it has none, as where a check of a parameter fails."""
        layout = self._program.layout
        given = [
            np.arctan2(x[..., 1], x[..., 0]) if p.radial else x
            for p, x in zip(layout, layout.unravel(point).values(), strict=True)
        ]
        with _in_python():
            return dict(zip(self._keys, self._function(*given), strict=True))
        return {}


@contextmanager
def _in_python() -> Iterator[None]:
    """Python needs no compiler. Its failure shows nothing about the JAX form, so it is ignored."""
    flags = pytensor.config.change_flags(cxx="", mode="FAST_COMPILE")
    with GRAPHS, warnings.catch_warnings(action="ignore"), flags, suppress(Exception):
        yield


@np.errstate(invalid="ignore")
def _largest_difference(x: Any, y: Any) -> float:
    """PyTensor runs the graph as it is written, and may overflow where JAX does not."""
    differences = abs(np.asarray(x, float) - np.asarray(y, float))
    return np.max(differences, where=np.isfinite(differences), initial=0)

"""Check the JAX form of a PyMC model against PyTensor's own evaluation of it."""

import warnings
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan

from coarea.compilation import compiled
from coarea.errors import ModelError
from coarea.model.program import Program
from coarea.model.traced import Traced

_POINTS = 2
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


def check_agreement(
    program: Program, inputs: list[Any], outputs: dict[tuple[str, str], Any]
) -> None:
    """`outputs` are PyTensor's terms and values, by role and name, in terms of `inputs`."""
    rng, layout = np.random.default_rng(0), program.layout
    for _ in range(_POINTS):
        free = layout.unravel(rng.uniform(-1, 1, layout.size))
        given = [
            np.arctan2(free[p.name][..., 1], free[p.name][..., 0]) if p.radial else free[p.name]
            for p in layout
        ]
        expected = _evaluate(inputs, list(outputs.values()), given)
        if expected is None:
            continue
        found = compiled(Traced.__call__, program.run, free)(program.run, free)
        for (role, name), wanted in zip(outputs, expected, strict=True):
            got, wanted = np.asarray(getattr(found, role)[name], float), np.asarray(wanted, float)
            # PyTensor runs the graph as it is written here, and may overflow where JAX does not.
            is_finite = np.isfinite(wanted) & np.isfinite(got)
            misses = np.abs(got - wanted)[is_finite]
            if (misses > 1e-5 * (1 + np.abs(wanted[is_finite]).max(initial=0))).any():
                raise ModelError(
                    f"The {'log density' if role == 'terms' else 'value'} of {name!r} differs by "
                    f"{misses.max():.3g} between PyTensor and its JAX form. Look for an operation "
                    "whose `jax_funcify` does not compute what its `perform` does."
                )


def _evaluate(inputs: list[Any], outputs: list[Any], given: list[Any]) -> list[Any] | None:
    """In Python, which needs no compiler. None if PyTensor cannot, as where a check fails."""
    with warnings.catch_warnings(), pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        warnings.simplefilter("ignore")
        try:
            mode = Mode(linker="py", optimizer="None")
            return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")(*given)
        except Exception:
            return None

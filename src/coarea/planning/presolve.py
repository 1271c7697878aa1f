"""Simplify the linear constraints on bounded parameters, before anything is fitted.

Variables that the equations force onto a limit are fixed there, and the measure is volume within
the face that is left. Those that an equation gives explicitly are substituted.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from coarea.errors import InfeasibleError, ModelError
from coarea.geometry.polytope import Affine, Polytope
from coarea.geometry.programmes import Conflict, Programmes
from coarea.geometry.sparse import matrices
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Parameter, Values
from coarea.model.sparse_products import product, take
from coarea.planning.probe import Probe
from coarea.target.declared import Declared, Face
from coarea.target.density import Density
from coarea.target.simplexes import with_open_simplexes

# Messages name this many limits or rows.
_SHOWN = 12


@dataclass(frozen=True, eq=False)
class Presolved:
    """A model with slacks in place of its bounds, and the polytope that its variables lie in."""

    model: Problem
    declared: Declared
    polytope: Polytope
    """Of the variables that are not fixed."""
    point: np.ndarray
    """All variables, at a point within it."""
    face: Face

    @classmethod
    def of(cls, model: Problem) -> "Presolved | None":
        """None if it has no such constraints, or the programmes fail. It raises if it is empty."""
        # A simplex keeps its own bijector, unless some of its shares are forced to zero.
        opened = with_open_simplexes(model)
        if opened and (declared := Declared.of(opened)) and declared.linear[0] in model.constraints:
            presolved = cls._of(model, declared)
            if presolved and presolved.is_fixed.any():
                return presolved
        return cls._of(model, declared) if (declared := Declared.of(model)) else None

    @classmethod
    def _of(cls, model: Problem, declared: Declared) -> "Presolved | None":
        equations = Density.of(declared.equations())
        residuals, jacobians, _ = Probe(equations).rows(np.zeros((1, declared.layout.size)))
        (matrix,) = matrices(jacobians)
        if not np.isfinite(residuals.sum() + matrix.sum()):
            return None
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.eliminate_zeros()
        whole = Polytope(matrix, -residuals[0], *declared.limits)
        programmes = Programmes(whole)
        if (interior := programmes.interior()) is None:
            # The sum of an opened simplex is no equation of the user's, to be blamed.
            if declared.model is model and (conflict := programmes.conflict()):
                raise _empty(conflict, whole, equations)
            return None
        point, is_fixed = interior
        if is_fixed.all():
            raise ModelError(
                "There is nothing to sample: the constraints and the limits leave a single point, "
                f"where {_listed(declared.settings(point, is_fixed))}.",
                [c.name for c in declared.linear],
            )
        polytope = whole.through(Affine.filling(np.where(is_fixed, point, np.nan)))
        return cls(model, declared, polytope, point, declared.face(point, is_fixed))

    @property
    def is_fixed(self) -> np.ndarray:
        return self.face.is_fixed

    @property
    def fixed(self) -> list[str]:
        return self.declared.settings(self.point, self.is_fixed)

    @cached_property
    def filling(self) -> Affine:
        return Affine.filling(np.where(self.is_fixed, self.point, np.nan))

    @cached_property
    def is_slack(self) -> np.ndarray:
        """For each variable of the polytope."""
        layout = self.declared.layout
        return layout.per_coordinate([bool(p.slack_of) for p in layout])[~self.is_fixed]

    def coordinates(self, init: np.ndarray | None) -> np.ndarray | None:
        """Rows of the model's coordinates, as those of `declared`. NaN stays NaN."""
        program, own = self.model.program, self.declared.model.program
        if init is None or own is program:
            return init
        rows = [own.unconstrain(program.values(program.layout.unravel(x))) for x in init]
        return np.array([own.layout.ravel(x) for x in rows])

    def expanded(self, back: Affine, x: Array) -> Array:
        """All variables, from those x for which `back(x)` gives the polytope's."""
        matrix, offset = self.filling.after(back)
        return product(matrix, x) + offset


class Substitution:
    """The model in its own coordinates, less those that are fixed or that an equation gives."""

    def __init__(self, presolved: Presolved, substitutes: bool = True) -> None:
        self._presolved, self._declared = presolved, presolved.declared
        polytope = presolved.polytope
        # A slack that needs no limits goes first: its bound is redundant.
        self._pivots = polytope.explicit(1 * ~presolved.is_slack) if substitutes else {}
        self.is_kept, self._is_left = ~presolved.is_fixed, np.diff(polytope.matrix.indptr) > 0
        self.is_kept[np.flatnonzero(self.is_kept)[list(self._pivots.values())]] = False
        self._is_left[list(self._pivots)] = False
        self.is_whole = not (abs(polytope.matrix) @ polytope.is_walled)[self._is_left].any()
        """Whether no equation on a bounded variable is left."""

    def coordinates(self, init: np.ndarray | None) -> np.ndarray | None:
        """Rows of the presolved model's coordinates, as those of this one."""
        init = self._presolved.coordinates(init)
        return None if init is None else init[:, self.is_kept]

    @cached_property
    def left(self) -> dict[Constraint, Constraint]:
        """What remains of each linear constraint."""
        linear = self._declared.linear
        parts = np.split(self._is_left, np.cumsum([c.size for c in linear])[:-1])
        return {c: c.part(rows) for c, rows in zip(linear, parts, strict=True)}

    @property
    def solved(self) -> tuple[Constraint, ...]:
        """The constraints that have lost any rows."""
        return tuple(c for c, part in self.left.items() if part.size < c.size)

    @cached_property
    def model(self) -> Problem:
        declared, is_kept = self._declared, self.is_kept
        if is_kept.all() and self._is_left.all():
            return declared.model
        masks = declared.layout.unravel(is_kept)
        layout = Layout(_part(p, masks[p.name]) for p in declared.layout if masks[p.name].any())
        back = self._presolved.polytope.substitution(self._pivots)
        spread = Affine.filling(np.where(is_kept, np.nan, 0.0)).matrix

        def run(free: Values) -> Evaluation:
            coordinates = product(spread, layout.ravel(free))
            kept = take(declared.variables_at(coordinates), np.flatnonzero(is_kept))
            variables = self._presolved.expanded(back, kept)
            evaluation = declared.evaluate(variables, self._presolved.face, (coordinates, is_kept))
            jacobians = dict(evaluation.log_jacobians)
            own = declared.model.program.run(declared.layout.unravel(coordinates)).log_jacobians
            jacobians |= {x: jnp.where(masks[x], own[x], 0.0) for x in declared.names}
            return evaluation._replace(log_jacobians=jacobians)

        return declared.restated(layout, run, [c for c in self.left.values() if c.size])


def _part(parameter: Parameter, mask: Any) -> Parameter:
    if mask.all():
        return parameter
    shape, elements = parameter.part or (parameter.free_shape, range(mask.size))
    kept = tuple(np.array(elements)[mask.ravel()].tolist())
    return parameter._replace(free_shape=(len(kept),), part=(shape, kept))


def _listed(items: list[str]) -> str:
    rest = f", and {len(items) - _SHOWN:,} more" * (len(items) > _SHOWN)
    return ", ".join(items[:_SHOWN]) + rest


def _empty(conflict: Conflict, polytope: Polytope, equations: Density) -> InfeasibleError:
    layout = equations.layout
    sides = (conflict.lower, "≥", polytope.lower), (conflict.upper, "≤", polytope.upper)
    limits = [f"{layout.label(i)} {sign} {x[i]:g}" for at, sign, x in sides for i in at]
    ties = equations.rows_where([bool(c.limits.value) for c in equations.constraints])
    rows = [repr(equations.row_label(x)) for x in np.setdiff1d(conflict.rows, ties)]
    parts = [f"the equation{'s' * (len(rows) > 1)} {_listed(rows)}"] * bool(rows)
    parts += [f"the limit{'s' * (len(limits) > 1)} {_listed(limits)}"] * bool(limits)
    return InfeasibleError(
        f"The region is empty: a linear programme proves that no point meets "
        f"{' together with '.join(parts)}. The smallest residual reached is {conflict.miss:.3g}. "
        "Check these against each other.",
        equations.names_of(conflict.rows),
    )

"""Turn each bound into a rigid constraint, quantity = slack, on a slack that keeps to the limits.

The slack's density is flat, so integrating it out leaves the indicator of the limits, and no other
term. The constraint is conditional whatever the others are, so it never enters a surface measure.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.model.bound import Bound
from coarea.model.constraint import Aside, Constraint
from coarea.model.edits import with_run
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Parameter, Values
from coarea.model.traced import trace


def with_slacks(model: Problem) -> Problem:
    """The new coordinates follow the model's own, and the new constraints its own too."""
    if not model.bounds:
        return model
    program, slacks = model.program, dict[Parameter, Bound]()
    for bound in model.bounds:
        name, rows = f"slack of {bound.name}", bound.rows
        while name in (*program.names, *(x.name for x in slacks)):
            name += "'"
        part = rows.shape, tuple(rows.elements.tolist())
        slacks[Parameter(name, (rows.size,), True, True, part=part, slack_of=bound.name)] = bound

    def run(free: Values) -> Evaluation:
        evaluation = program.run(free)
        values, log_jacobians = dict(evaluation.values), dict(evaluation.log_jacobians)
        for slack, bound in slacks.items():
            mapped = within(free[slack.name], bound.lower, bound.upper)
            values[slack.name], log_jacobians[slack.name] = mapped
        return evaluation._replace(values=values, log_jacobians=log_jacobians)

    def unconstrain(values: Values) -> Values:
        own = {x: values[x] for x in program.parameters}
        added = {x.name: _coordinate(values[x.name], y.lower, y.upper) for x, y in slacks.items()}
        return program.unconstrain(own) | added

    layout = Layout([*program.layout, *slacks])
    widened = with_run(model, run, layout=layout, unconstrain=unconstrain)
    added = (_tie(bound, slack.name, widened) for slack, bound in slacks.items())
    return replace(widened, constraints=(*model.constraints, *added), bounds=())


def within(x: Any, lower: np.ndarray, upper: np.ndarray) -> tuple[Array, Array]:
    """The value between these limits for a coordinate, and the log Jacobian up to a constant."""
    is_interval, anchor, reach = _cases(lower, upper)
    logs = x - jax.nn.softplus(x) * is_interval
    return anchor + reach * jnp.exp(logs), logs - jax.nn.softplus(x) * is_interval


def _coordinate(value: Any, lower: np.ndarray, upper: np.ndarray) -> Array:
    is_interval, anchor, reach = _cases(lower, upper)
    share = (value - anchor) / reach
    return jnp.log(share) - jnp.log1p(-jnp.where(is_interval, share, 0.0))


def _cases(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which limits are both finite, a finite one of each pair, and the way from it."""
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    reach = np.where(has_lower, np.where(has_upper, upper - lower, 1.0), -1.0)
    return has_lower & has_upper, np.where(has_lower, lower, upper), reach


def _tie(bound: Bound, slack: str, model: Problem) -> Constraint:
    rows, size = bound.rows, int(np.prod(bound.rows.shape))

    def residual(values: Values) -> Array:
        own = values[slack]
        own = own if rows.size == size else jnp.zeros(size).at[rows.elements].set(own)
        return rows.quantity(values) - own.reshape(rows.shape)

    quantity = trace(residual, model.program.values.types, rows.name)
    return replace(rows, quantity=quantity, limits=Aside(bound.kind))

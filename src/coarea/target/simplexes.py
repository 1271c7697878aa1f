"""Restate a simplex as bounded shares with a sum of 1, in which presolve can see its faces."""

import jax
import jax.numpy as jnp
import numpy as np

from coarea.model.edits import with_run
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Parameter, Program, Values
from coarea.target.declared import run_at


def with_open_simplexes(model: Problem) -> Problem | None:
    """None unless a rigid constraint reads a simplex."""
    program = model.program
    read = set().union(*(c.quantity.reads() for c in model.constraints if not c.is_soft))
    names = [x for x in sorted(program.parameters_behind(read)) if _is_simplex(program, x)]
    if not names:
        return None
    shapes = {name: program.values.types[name].shape for name in names}

    def run(free: Values) -> Evaluation:
        own = {name: jnp.exp(free[name]) for name in names}
        blank = free | {x: np.zeros(program.layout.types[x].shape) for x in names}
        # These stay above 0 where presolve fixes a value there, so they have coordinates.
        shares = {name: jax.nn.softmax(free[name]) for name in names}
        found = unconstrain_old(program.values(blank) | shares)
        evaluation = run_at(program.run, own, free | {name: found[name] for name in names})
        jacobians = evaluation.log_jacobians | {name: free[name] for name in names}
        return evaluation._replace(log_jacobians=jacobians)

    def unconstrain_old(values: Values) -> Values:
        return program.unconstrain({name: values[name] for name in program.parameters})

    def unconstrain(values: Values) -> Values:
        return unconstrain_old(values) | {name: jnp.log(values[name]) for name in names}

    layout = Layout(
        Parameter(p.name, shapes[p.name], True, True) if p.name in names else p
        for p in program.layout
    )
    opened = with_run(model, run, layout=layout, unconstrain=unconstrain)
    for name in names:
        opened = opened.constrain(lambda p, x=name: p[x].sum(axis=-1), 1, name=f"sum of {name}")  # type: ignore[misc]
    return opened


def _is_simplex(program: Program, name: str) -> bool:
    """No other bounded support has one coordinate fewer than elements, along its last axis."""
    (parameter,) = (p for p in program.layout if p.name == name)
    *batch, last = program.values.types[name].shape or (0,)
    return parameter.bounded and parameter.free_shape == (*batch, last - 1)

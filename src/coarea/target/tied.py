"""Give a quantity that has a law a coordinate of its own, tied to it by a rigid constraint.

The distribution is the same. But the law's bounds become a bijector in place of a wall, a narrow
law costs no more than a wide one, and the components that it singles out are found and weighted.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from coarea.model.edits import with_run
from coarea.model.law import Law
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Parameter, Values
from coarea.model.traced import Traced
from coarea.target.slacks import with_slacks

if TYPE_CHECKING:
    from numpyro.distributions.constraints import Constraint as Support


def exposed(model: Problem) -> Problem:
    """With coordinates for its laws and its bounds, which follow the model's own."""
    for law in model.laws:
        if law.log_weight is not None:
            support = law.distribution.support
            model = tied(model, law.name, law.term, law.quantity, support, law.log_weight)
    return with_slacks(replace(model, laws=()) if model.laws else model)


def is_bounded(support: "Support", shape: tuple[int, ...]) -> bool:
    return not np.all([support(np.full(shape, x)) for x in (-1e300, 1e300)])


def tied(
    model: Problem,
    name: str,
    term: str,
    quantity: Traced,
    support: "Support",
    log_weight: Callable[[Array], Array],
) -> Problem:
    """The model with `log_weight(quantity)` as this term, and the quantity within `support`."""
    from numpyro.distributions.transforms import biject_to

    program, shape, transform = model.program, quantity.types.shape, biject_to(support)
    coordinate = Parameter(f"value for the {term}", shape, True, is_bounded(support, shape))

    def run(free: Values) -> Evaluation:
        evaluation, own = program.run(free), coordinate.name
        value = transform(free[own])
        log_jacobian = transform.log_abs_det_jacobian(free[own], value)
        return evaluation._replace(
            values=evaluation.values | {own: value},
            terms=evaluation.terms | {term: log_weight(value)},
            log_jacobians=evaluation.log_jacobians | {own: log_jacobian},
        )

    def unconstrain(values: Values) -> Values:
        own = program.unconstrain({x: values[x] for x in program.parameters})
        return own | {coordinate.name: transform.inv(values[coordinate.name])}

    layout = Layout([*program.layout, coordinate])
    widened = with_run(model, run, layout=layout, unconstrain=unconstrain)

    def residual(values: Values) -> Array:
        # Chains hardly cross a fold, where the density is zero. An equation that changes sign
        # there makes each side a component of its own, with moves between them.
        return values.get(Law.side(name), 1.0) * (quantity(values) - values[coordinate.name])

    return widened.constrain(residual, name=name)

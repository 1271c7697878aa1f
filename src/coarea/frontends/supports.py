"""The supports that parameters are declared on, and the tracing of a model over them."""

from collections.abc import Callable
from functools import partial

from numpyro.distributions import constraints
from numpyro.distributions.transforms import (
    IdentityTransform,
    Transform,
    ZeroSumTransform,
    biject_to,
)

from coarea.errors import ModelError
from coarea.frontends.angles import Direction, declare_angle, length_terms
from coarea.frontends.bijectors import CorrelationFactor, HalfLine, Interval, Simplex
from coarea.frontends.logarithms import with_exact_logs
from coarea.model.indices import check_indices
from coarea.model.program import Evaluation, Layout, Parameter, Values
from coarea.model.traced import Traced, trace


def bijector(name: str, support: constraints.Constraint) -> Transform:
    """Its log Jacobian is for each of the smallest independent parts of the value."""
    if not isinstance(support, constraints.Constraint):
        raise ModelError(
            f"The support of {name!r} must be a NumPyro constraint, such as "
            f"numpyro.distributions.constraints.positive, not {support!r}."
        )
    if support.is_discrete:
        raise ModelError(
            f"The parameter {name!r} is discrete, and coarea samples continuous parameters only. "
            "Sum it out of the density, or observe it."
        )
    if isinstance(support, constraints.independent):
        support = support.base_constraint
    try:
        return _marking_bijector(support) or biject_to(support)
    except NotImplementedError:
        raise ModelError(
            f"The support of {name!r}, {support}, has no bijector. Declare the parameter on the "
            "reals, and state its support with `constrain`."
        ) from None


def declare(name: str, support: constraints.Constraint, shape: tuple[int, ...]) -> Parameter:
    transform = bijector(name, support)
    if len(shape) < support.event_dim:
        raise ModelError(f"The shape {shape} of {name!r} has too few dimensions for {support}.")
    if isinstance(transform, Direction):
        return declare_angle(name, shape)
    free_shape = tuple(transform.inverse_shape(shape))
    is_linear = isinstance(transform, IdentityTransform | ZeroSumTransform)
    return Parameter(name, free_shape, transform.codomain.event_dim == 0, bounded=not is_linear)


def trace_model(
    run: Callable[[Values], Evaluation], layout: Layout, what: str, *, may_drop: bool = True
) -> Traced:
    """Trace a model, with all that its bijectors need. `may_drop` is that of `check_indices`."""

    def whole(free: Values) -> Evaluation:
        evaluation = run(free)
        return evaluation._replace(terms=evaluation.terms | length_terms(layout, free))

    has_bounds = any(parameter.bounded for parameter in layout)
    traced = trace(partial(with_exact_logs, whole) if has_bounds else whole, layout.types, what)
    check_indices(traced, what, may_drop=may_drop)
    return traced.select(lambda evaluation: evaluation) if has_bounds else traced


def _marking_bijector(support: constraints.Constraint) -> Transform | None:
    """Only for NumPyro's own supports: a subclass may have registered a bijector of its own."""
    kind, c = type(support), constraints
    if kind is type(c.circular):
        return Direction()
    if kind is type(c.simplex):
        return Simplex()
    if kind is type(c.corr_cholesky):
        return CorrelationFactor()
    if kind in (c.interval, c.open_interval, type(c.unit_interval)):
        return Interval(support.lower_bound, support.upper_bound)
    if kind in (c.greater_than, c.greater_than_eq, type(c.positive), type(c.nonnegative)):
        return HalfLine(support.lower_bound)
    if kind in (c.less_than, c.less_than_eq):
        return HalfLine(support.upper_bound, -1.0)
    return None

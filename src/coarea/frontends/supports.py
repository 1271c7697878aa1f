"""Bijectors for the supports that parameters are declared on."""

from numpyro.distributions import constraints
from numpyro.distributions.transforms import (
    IdentityTransform,
    IndependentTransform,
    Transform,
    ZeroSumTransform,
    biject_to,
)

from coarea.errors import ModelError
from coarea.frontends.angles import Direction, declare_angle
from coarea.model.program import Parameter


def bijector(name: str, support: constraints.Constraint) -> Transform:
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
    if _is_circular(support):
        return Direction()
    try:
        return biject_to(support)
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
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    is_linear = isinstance(transform, IdentityTransform | ZeroSumTransform)
    return Parameter(name, free_shape, transform.codomain.event_dim == 0, bounded=not is_linear)


def _is_circular(support: constraints.Constraint) -> bool:
    if isinstance(support, constraints.independent):
        support = support.base_constraint
    return isinstance(support, type(constraints.circular))

"""An angle as the direction of a point in the plane, so that the circle has no cut at ±π."""

from dataclasses import replace
from functools import wraps
from math import lgamma, log, tau
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ParameterFreeTransform

from coarea.model.constraint import Constraint
from coarea.model.program import Layout, Parameter, Program, Values
from coarea.model.traced import trace
from coarea.public import Model

# The squared length is Gamma(_POWER + 1, _POWER): a ring of radius 1 and width 1 / (2 √_POWER).
# A wider ring makes a needle of a concentrated angle, and a narrower one is slow to go round.
_POWER = 16.0
_LOG_NORMALISER = _POWER + lgamma(_POWER + 1) - (_POWER + 1) * log(_POWER) - log(2)


class Direction(ParameterFreeTransform):
    """Maps pairs of coordinates, along the last axis, to their angle in [-π, π]."""

    domain = constraints.real_vector
    codomain = constraints.circular

    def __call__(self, x: Any) -> Array:
        return jnp.arctan2(x[..., 1], x[..., 0])

    def _inverse(self, y: Any) -> Array:
        return jnp.stack([jnp.cos(y), jnp.sin(y)], axis=-1)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        """The constant with which `length_terms` integrates to one along each ray."""
        return jnp.full(x.shape[:-1], -_LOG_NORMALISER)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1]

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, 2)


def declare_angle(name: str, shape: tuple[int, ...]) -> Parameter:
    return Parameter(name, (*shape, 2), elementwise=False, bounded=False, radial=True)


def length_terms(layout: Layout, free: Values) -> Values:
    """The log density of the unused length behind each angle, which is 0 at its peak.

    It is a term and no Jacobian, or `optimize` would drop it and find no curvature along it.
    """
    squares = {p.name: (free[p.name] ** 2).sum(axis=-1) for p in layout if p.radial}
    return {f"{name}[length]": _POWER * (jnp.log(x) - x + 1) for name, x in squares.items()}


def model_of(program: Program) -> Model:
    """The model of a program whose radial parameters are angles."""
    return (AngularModel if any(p.radial for p in program.layout) else Model)(program)


class AngularModel(Model):
    """A model in which a constraint on an angle measures its residual round the circle."""

    @wraps(Model.constrain)
    def constrain(self, *args: Any, **kwargs: Any) -> Self:
        added = super().constrain(*args, **kwargs).constraints[len(self.constraints) :]
        wrapped = (replace(c, period=tau) if self._is_angle(c) else c for c in added)
        return replace(self, constraints=(*self.constraints, *wrapped))

    def _is_angle(self, constraint: Constraint) -> bool:
        program, quantity = self.program, constraint.quantity
        angles = {p.name for p in program.layout if p.radial}
        whole = trace(lambda x: quantity(program.values(x)), program.layout.types, constraint.name)
        return whole.reads() <= angles and whole.is_angle

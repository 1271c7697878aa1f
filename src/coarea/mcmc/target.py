"""What the sampler samples, and a point of its phase space."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from coarea.geometry.frame import Redundancy
from coarea.geometry.gram import Factors, GramSolver
from coarea.geometry.projection import ROUNDING_LIMIT


class Target(Protocol):
    """A log density on Rⁿ, conditioned on residual(q) = 0. It must be a pytree."""

    @property
    def n_rows(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def redundancy(self) -> Redundancy | None: ...

    @property
    def gram(self) -> GramSolver: ...

    @property
    def is_flat(self) -> bool:
        """Whether the residual is affine."""

    @property
    def rounding(self) -> Any:
        """A bound on the rounding error in each row of the residual."""

    @property
    def needs_full_newton(self) -> bool:
        """Whether the rows are so nearly dependent that a frozen Jacobian is of no use."""

    @property
    def walls(self) -> Any:
        """The `Walls` that trajectories reflect at, which have a metric of their own; or None."""

    @property
    def least_scale(self) -> Any:
        """For each coordinate, in any metric."""

    def folded(self) -> "Target":
        """The same, with what depends on no position computed in advance."""

    def unlifted(self) -> "Target":
        """The distribution of the leading coordinates, if the others follow from them."""

    def lift(self, coordinates: Array) -> Array:
        """The position that begins with these."""

    def log_density(self, position: Array) -> Array: ...

    def residual(self, position: Array) -> Array: ...


class Point(NamedTuple):
    """A point of phase space. Vectors belong to the metric's coordinates."""

    position: Array
    momentum: Array
    force: Array
    """The tangential gradient of `log_density` less the Fixman term."""
    log_density: Array
    factors: Factors | None = None
    """Of the Gram matrix. A flat set has the same everywhere, and no Fixman term."""
    bend: Array | None = None
    """The constraint's force on the way here."""

    @property
    def acceleration(self) -> Array:
        return self.force if self.bend is None else self.force + self.bend

    @property
    def energy(self) -> Array:
        fixman = 0.0 if self.factors is None else self.factors.half_log_det
        return 0.5 * jnp.sum(self.momentum**2) - self.log_density + fixman

    def reverse(self) -> "Point":
        return self._replace(momentum=-self.momentum)


def is_on_set(target: Target, position: Array) -> Array:
    """With more rows than normals, a projection that converges may zero only a part of them."""
    if target.redundancy is None:
        return jnp.array(True)
    distances = target.residual(position) / target.redundancy.row_sizes
    return jnp.sum(distances**2) <= ROUNDING_LIMIT**2

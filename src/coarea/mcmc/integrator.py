"""Choose the integrator that a target needs."""

from typing import Protocol

from jax import Array

from coarea.geometry.metric import Metric
from coarea.mcmc.leapfrog import Leapfrog
from coarea.mcmc.rattle import Rattle
from coarea.mcmc.target import Point, Target


class Integrator(Protocol):
    @property
    def constant_energy(self) -> Array | float:
        """What a point's energy leaves out: the Fixman term, where it is the same everywhere."""

    def blank(self, position: Array, noise: Array) -> Point:
        """A point that a step of length zero completes, with its momentum made from `noise`.

        That spares a program a second copy of the model.
        """

    def step(self, step_size: Array, start: Point) -> tuple[Point, Array]:
        """Reversible and volume-preserving. Returns the new point and an `Outcome`."""


def integrator_for(target: Target, metric: Metric) -> Integrator:
    return Leapfrog(target, metric) if target.is_flat else Rattle(target, metric)

"""The benchmark problems, as coarea models."""

import jax.numpy as jnp
import numpy as np

import coarea
from benchmarks.constants import BONDS, CONCENTRATION, CURVE_SCALE, STIFFNESS, TILT
from coarea.geometry.gram import Dense
from coarea.geometry.rank import Rows
from coarea.target.density import Density
from coarea.target.target import ReducedTarget
from examples import milk


def torus(scale=None):
    def tube(p):
        x, y, z = p["q"]
        return (1 - jnp.sqrt(x**2 + y**2)) ** 2 + z**2

    return coarea.from_log_density(lambda p: 0.0, {"q": (3,)}).constrain(tube, 0.25, scale=scale)


def sphere(scale=None):
    model = coarea.from_log_density(lambda p: CONCENTRATION * p["q"][0], {"q": (100,)})
    return model.constrain(lambda p: p["q"] @ p["q"], 1.0, scale=scale)


def stiefel(scale=None):
    model = coarea.from_log_density(lambda p: jnp.sum(TILT * p["q"]), {"q": TILT.shape})
    return model.constrain(lambda p: p["q"].T @ p["q"], np.eye(4), scale=scale)


def curve(scale=CURVE_SCALE):
    def level(p):
        x, y = p["q"]
        return y**2 + 3 * x**2 * (x**2 - 1)

    model = coarea.from_log_density(lambda p: -0.5 * jnp.sum(p["q"] ** 2), {"q": (2,)})
    return model.constrain(level, 1.0, scale=scale)


def chain(scale=None, bonds=BONDS):
    """Atoms in space, the first bonded to the origin, with a worm-like bending energy."""

    def vectors(p):
        return jnp.diff(p["q"], axis=0, prepend=0.0)

    def bending(p):
        return STIFFNESS * jnp.sum(vectors(p)[1:] * vectors(p)[:-1])

    model = coarea.from_log_density(bending, {"q": (bonds, 3)})
    return model.constrain(lambda p: jnp.sum(vectors(p) ** 2, axis=1), 1.0, scale=scale)


def milk_model(scale=None):
    model = coarea.from_numpyro(milk.spending, milk.DATA["direct_est"], milk.DATA["std_error"])
    return model.constrain("regional_mean", milk.BENCHMARKS, scale=scale)


def soft_log_density(model):
    """The log density of a model whose constraints are all penalties, and its dimension."""
    density = Density.of(model)
    target = ReducedTarget(
        density, Rows(()), None, Dense(), np.zeros(0), (False,) * len(model.constraints)
    )
    return target.log_density, target.size


PROBLEMS = {
    "torus": torus,
    "sphere": sphere,
    "stiefel": stiefel,
    "curve": curve,
    "chain": chain,
    "milk": milk_model,
}

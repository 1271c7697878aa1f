"""How often `optimize` and SciPy's trust-constr find the optimum of problems that have a known one.

    python -m benchmarks.against_scipy

The problems named hs are from the collection of Hock and Schittkowski (1981).
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from scipy import optimize

import coarea

SEEDS = 20
ROOT_2 = np.sqrt(2)
SYMMETRIC = np.add(*(lambda x: (x, x.T))(np.random.default_rng(0).standard_normal((10, 10))))


class Problem(NamedTuple):
    size: int
    objective: Callable
    equations: Callable
    minimum: float
    bounds: tuple | None = None

    def residual(self, x):
        return jnp.array(self.equations(x))

    def model(self):
        supports = {"x": constraints.interval(*map(np.array, self.bounds))} if self.bounds else None
        model = coarea.from_log_density(
            lambda p: -self.objective(p["x"]), {"x": self.size}, supports=supports
        )
        return model.constrain(lambda p: self.residual(p["x"]))


PROBLEMS = {
    "hs6": Problem(2, lambda x: (1 - x[0]) ** 2, lambda x: [10 * (x[1] - x[0] ** 2)], 0.0),
    "hs7": Problem(
        2,
        lambda x: jnp.log1p(x[0] ** 2) - x[1],
        lambda x: [(1 + x[0] ** 2) ** 2 + x[1] ** 2 - 4],
        -np.sqrt(3),
    ),
    "hs27": Problem(
        3,
        lambda x: 0.01 * (x[0] - 1) ** 2 + (x[1] - x[0] ** 2) ** 2,
        lambda x: [x[0] + x[2] ** 2 + 1],
        0.04,
    ),
    "hs39": Problem(
        4,
        lambda x: -x[0],
        lambda x: [x[1] - x[0] ** 3 - x[2] ** 2, x[0] ** 2 - x[1] - x[3] ** 2],
        -1.0,
    ),
    "hs40": Problem(
        4,
        lambda x: -x.prod(),
        lambda x: [x[0] ** 3 + x[1] ** 2 - 1, x[0] ** 2 * x[3] - x[2], x[3] ** 2 - x[1]],
        -0.25,
    ),
    "hs41": Problem(
        4,
        lambda x: 2 - x[:3].prod(),
        lambda x: [x[0] + 2 * x[1] + 2 * x[2] - x[3]],
        52 / 27,
        ([0.0] * 4, [1.0, 1.0, 1.0, 2.0]),
    ),
    "hs42": Problem(
        4,
        lambda x: jnp.sum((x - np.arange(1, 5)) ** 2),
        lambda x: [x[0] - 2, x[2] ** 2 + x[3] ** 2 - 2],
        28 - 10 * ROOT_2,
    ),
    "hs78": Problem(
        5,
        lambda x: x.prod(),
        lambda x: [x @ x - 10, x[1] * x[2] - 5 * x[3] * x[4], x[0] ** 3 + x[1] ** 3 + 1],
        -2.91970041,
    ),
    "eigenvector": Problem(
        10, lambda x: x @ SYMMETRIC @ x, lambda x: [x @ x - 1], np.linalg.eigvalsh(SYMMETRIC)[0]
    ),
}


def scipy_minima(problem):
    """One run for each seed, from a random point, with exact first and second derivatives."""
    weighted = jax.hessian(lambda x, weights: weights @ problem.residual(x))
    functions = map(jax.jit, (problem.residual, jax.jacobian(problem.residual), weighted))
    residual, jacobian, hessian = functions
    equations = optimize.NonlinearConstraint(residual, 0, 0, jac=jacobian, hess=hessian)
    objective, gradient = jax.jit(problem.objective), jax.jit(jax.grad(problem.objective))
    curvature = jax.jit(jax.hessian(problem.objective))
    for seed in range(SEEDS):
        start = np.random.default_rng(seed).uniform(*problem.bounds or (-2, 2), problem.size)
        result = optimize.minimize(
            objective,
            start,
            method="trust-constr",
            jac=gradient,
            hess=lambda x: np.array(curvature(x)),
            constraints=equations,
            bounds=problem.bounds and optimize.Bounds(*problem.bounds),
        )
        yield result.fun if result.constr_violation < 1e-6 else np.inf


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| problem | coarea | coarea, one start | trust-constr |\n|---|--:|--:|--:|")
    for name, problem in PROBLEMS.items():
        model = problem.model()
        minima = [
            [-coarea.optimize(model, seed=seed, starts=starts).log_density for seed in range(SEEDS)]
            for starts in (64, 1)
        ]
        minima.append(list(scipy_minima(problem)))
        found = np.sum(np.abs(np.array(minima) - problem.minimum) < 1e-3, axis=1)
        print(f"| {name} | {' | '.join(map(str, found))} |", flush=True)

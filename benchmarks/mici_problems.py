"""The benchmark problems for Mici, with derivatives written by hand in NumPy.

Each has the conditional measure. Where det G is constant that equals the surface measure,
and Mici is spared the Gram term.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mici
import numpy as np

from benchmarks.constants import BONDS, CONCENTRATION, CURVE_SCALE, STIFFNESS, TILT


class Problem(NamedTuple):
    potential: Callable
    gradient: Callable
    residual: Callable
    jacobian: Callable
    hessian_product: Callable | None
    """(q, W) to Σ W_ij ∂²c_i / ∂q_j ∂q; None if det G is constant."""
    start: np.ndarray
    metric: str | np.ndarray = "identity"
    """A mass matrix; or "identity"; or "diagonal" for an adapted one."""
    parameters: Callable = lambda draws: draws


def torus():
    def jacobian(q):
        pull = 2 * (1 - 1 / np.hypot(q[0], q[1]))
        return np.array([[pull * q[0], pull * q[1], 2 * q[2]]])

    def residual(q):
        return np.array([(1 - np.hypot(q[0], q[1])) ** 2 + q[2] ** 2 - 0.25])

    return Problem(lambda q: 0.0, np.zeros_like, residual, jacobian, None, np.array([1.5, 0, 0]))


def sphere():
    gradient = -CONCENTRATION * np.eye(100)[0]
    return Problem(
        lambda q: gradient @ q,
        lambda q: gradient,
        lambda q: np.array([q @ q - 1]),
        lambda q: 2 * q[None],
        None,
        np.full(100, 0.1),
    )


def stiefel():
    (rows, columns), tilt = np.triu_indices(4), TILT.ravel()
    pairs = np.eye(4)[rows, :, None] * np.eye(4)[columns, None, :]
    pairs, identity = pairs + pairs.mT, np.eye(4)[rows, columns]

    def residual(q):
        matrix = q.reshape(TILT.shape)
        return (matrix.T @ matrix)[rows, columns] - identity

    def jacobian(q):
        return (q.reshape(TILT.shape) @ pairs).reshape(len(rows), -1)

    start = np.eye(*TILT.shape).ravel()
    return Problem(lambda q: -tilt @ q, lambda q: -tilt, residual, jacobian, None, start)


def curve():
    return Problem(
        lambda q: 0.5 * q @ q,
        lambda q: q.copy(),
        lambda q: np.array([q[1] ** 2 + 3 * q[0] ** 2 * (q[0] ** 2 - 1) - 1 - CURVE_SCALE * q[2]]),
        lambda q: np.array([[12 * q[0] ** 3 - 6 * q[0], 2 * q[1], -CURVE_SCALE]]),
        lambda q, w: w[0] * np.array([36 * q[0] ** 2 - 6, 2.0, 0.0]),
        np.array([0.0, 1.0, 0.0]),
        parameters=lambda draws: draws[..., :2],
    )


def chain():
    difference = np.eye(BONDS) - np.eye(BONDS, k=-1)
    coupling = -STIFFNESS * difference.T @ (np.eye(BONDS, k=1) + np.eye(BONDS, k=-1)) @ difference

    def gradient(q):
        return (coupling @ q.reshape(-1, 3)).ravel()

    # Mici's covariance adapter fails here, so it is given the exact covariance for nothing.
    correlation = 1 / np.tanh(STIFFNESS) - 1 / STIFFNESS
    bond_covariance = correlation ** np.abs(np.arange(BONDS)[:, None] - np.arange(BONDS)) / 3

    def bonds(q):
        return difference @ q.reshape(-1, 3)

    def hessian_product(q, w):
        pulls = np.einsum("ij,ijk->ik", difference, w.reshape(BONDS, BONDS, 3))
        return 2 * (difference.T @ pulls).ravel()

    return Problem(
        lambda q: 0.5 * q @ gradient(q),
        gradient,
        lambda q: np.sum(bonds(q) ** 2, axis=1) - 1,
        lambda q: (2 * difference[:, :, None] * bonds(q)[:, None]).reshape(BONDS, -1),
        hessian_product,
        np.cumsum(np.eye(3)[np.arange(BONDS) % 3], axis=0).ravel(),
        np.kron(difference.T @ np.linalg.inv(bond_covariance) @ difference, np.eye(3)),
    )


def milk():
    """The coordinates are log s, then m, then u."""
    path = Path(__file__).parents[1] / "examples" / "expenditure_on_milk.csv"
    region, _, size, direct, error, _ = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
    member = (np.arange(1, 5)[:, None] == region).astype(float)
    weights = np.hstack([np.zeros((4, 5)), member * size / (member @ size)[:, None]])
    benchmarks = weights[:, 5:] @ direct

    def potential(q):
        s, m, u = np.exp(q[0]), q[1:5], q[5:]
        effects, misfit = (u - m @ member) / s, (np.exp(u) - direct) / error
        return 0.5 * (s**2 + m @ m + effects @ effects + misfit @ misfit) + (len(u) - 1) * q[0]

    def gradient(q):
        s, m, u = np.exp(q[0]), q[1:5], q[5:]
        effects, estimate = (u - m @ member) / s, np.exp(u)
        by_scale = s**2 - effects @ effects + len(u) - 1
        by_area = effects / s + (estimate - direct) * estimate / error**2
        return np.concatenate([[by_scale], m - member @ effects / s, by_area])

    return Problem(
        potential,
        gradient,
        lambda q: weights @ np.exp(q) - benchmarks,
        lambda q: weights * np.exp(q),
        lambda q, w: np.sum(w * weights, axis=0) * np.exp(q),
        np.concatenate([[-2.0], np.zeros(4), np.log(direct)]),
        "diagonal",
    )


PROBLEMS = {problem.__name__: problem for problem in (torus, sphere, stiefel, curve, chain, milk)}


def run_chain(problem, seed, warmup, draws, max_tree_depth=10):
    """One chain's draws of the parameters, and the seconds that its sampling phase took."""
    system = mici.systems.DenseConstrainedEuclideanMetricSystem(
        problem.potential,
        problem.residual,
        metric=None if isinstance(problem.metric, str) else problem.metric,
        grad_neg_log_dens=problem.gradient,
        jacob_constr=problem.jacobian,
        mhp_constr=lambda q: lambda w: problem.hessian_product(q, w),
        dens_wrt_hausdorff=problem.hessian_product is None,
    )
    integrator = mici.integrators.ConstrainedLeapfrogIntegrator(system)
    sampler = mici.samplers.DynamicMultinomialHMC(
        system, integrator, np.random.default_rng(seed), max_tree_depth=max_tree_depth
    )
    adapters = [mici.adapters.DualAveragingStepSizeAdapter()]
    if isinstance(problem.metric, str) and problem.metric == "diagonal":
        adapters.append(mici.adapters.OnlineVarianceMetricAdapter())
    options = {"display_progress": False, "trace_funcs": [lambda state: {"q": state.pos}]}
    with np.errstate(all="ignore"):
        warm = sampler.sample_chains(warmup, 1, [problem.start], adapters=adapters, **options)
        began = time.perf_counter()
        main = sampler.sample_chains(0, draws, warm.final_states, adapters=[], **options)
    return problem.parameters(main.traces["q"][0]), time.perf_counter() - began

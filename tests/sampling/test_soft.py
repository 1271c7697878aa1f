"""Soft constraints against exact moments, by lifting and by penalty."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import coarea
from tests.support import (
    assert_mean,
    ellipse,
    ess,
    flat,
    funnel,
    independent,
    margins,
    normal,
    parabola,
    posterior,
)

both_methods = pytest.mark.parametrize("method", ["manifold", "penalty"])


@pytest.mark.slow
@pytest.mark.parametrize(("measure", "exact"), [("conditional", 4.5), ("surface", 3.476396)])
def test_tight_ellipse_has_the_rigid_limit(measure, exact):
    p = posterior(flat(x=(), y=()).constrain(ellipse, 1.0, scale=1e-4, measure=measure))
    assert_mean(p["x"] ** 2, exact, 4.5 + 3.476396 - exact)


@pytest.mark.slow
@both_methods
@pytest.mark.parametrize(
    ("measure", "exact", "bugs"),
    [("conditional", 1.16605, (1.270438, 1.044371)), ("surface", 1.044371, (1.16605,))],
)
def test_ellipse_at_a_finite_scale(method, measure, exact, bugs):
    model = normal(x=(), y=()).constrain(ellipse, 1.0, scale=0.5, measure=measure)
    assert_mean(posterior(model, 20000, method=method)["x"] ** 2, exact, *bugs)


@pytest.mark.parametrize(("measure", "exact"), [("conditional", 1.718502), ("surface", 2.523233)])
def test_loose_constraint_keeps_its_gram_term(measure, exact):
    model = normal(x=(), y=()).constrain(lambda p: p["x"] * p["y"], scale=2.0, measure=measure)
    trace = coarea.sample(model, draws=5000, seed=1)
    assert trace.posterior.attrs["lifted"] == ""
    assert_mean(trace.posterior.x**2 + trace.posterior.y**2, exact, 1.718502 + 2.523233 - exact)


@pytest.mark.parametrize(
    ("scale", "exact", "bug"), [(0.2, 0.5277718, 1.960009), (0.01, 0.6379479, 2.01546)]
)
def test_lifted_funnel(scale, exact, bug):
    assert_mean(posterior(funnel(scale), method="manifold")["v"], exact, bug)


@both_methods
def test_unknown_scale_with_more_equations_than_parameters(method):
    model = normal(mu=(), s=()).constrain(
        lambda p: p["mu"] * jnp.ones(5),
        [-0.5, 0.3, 1.1, 2.0, 0.8],
        scale=lambda p: jnp.exp(p["s"]),
    )
    bugs = 1.155849, -0.4030721, -0.06095712, 0.8802818
    assert_mean(posterior(model, method=method)["s"], 0.01854285, *bugs)


@both_methods
def test_skewed_noise_and_a_scale_by_name(method):
    """x = 1 + s × Gumbel noise, where nothing else informs x: s keeps its prior."""
    model = coarea.from_log_density(
        lambda p: dist.Gamma(20.0, 10.0).log_prob(p["s"]),
        {"x": (), "s": ()},
        supports={"s": dist.constraints.positive},
    ).constrain("x", 1.0, scale="s", noise=dist.Gumbel())
    p = posterior(model, method=method, target_accept=0.9)
    assert_mean(p["s"], 2.0, 2.1)
    assert_mean(p["x"], 1 + 2 * np.euler_gamma, 1 - 2 * np.euler_gamma)


@pytest.mark.slow
@both_methods
def test_array_scale_with_rigid_elements_and_heavy_tails(method):
    model = normal(x=3).constrain("x", [1, 2, 3], scale=[0.5, 0, 1], noise=dist.StudentT(3))
    x = posterior(model, method=method)["x"]

    def mean(value, scale):
        def moment(power):
            def density(x):
                return x**power * stats.norm.pdf(x) * stats.t.pdf((x - value) / scale, 3)

            return integrate.quad(density, -10, 10)[0]

        return moment(1) / moment(0)

    assert_mean(x[..., 0], mean(1, 0.5), 0.8)
    assert_mean(x[..., 2], mean(3, 1), 1.5)
    np.testing.assert_allclose(x[..., 1], 2)


@pytest.mark.slow
def test_correlated_noise():
    covariance = np.array([[1.0, 0.8], [0.8, 1.0]])
    noise = dist.MultivariateNormal(np.zeros(2), covariance)
    x = posterior(flat(x=2).constrain("x", scale=0.1, noise=noise))["x"]
    assert_mean(x.prod(-1), 0.008, 0.0)


def test_no_draw_is_left_off_the_set_by_a_slow_projection():
    trace = coarea.sample(
        flat(x=(), y=()).constrain(ellipse, 1.0, scale=0.1), draws=100_000, seed=1
    )
    assert trace.sample_stats["constraint_residual"].max() < 1e-7


def test_rigid_and_soft_together():
    model = (
        normal(x=3)
        .constrain(lambda p: p["x"].sum(), 3)
        .constrain(lambda p: p["x"][0], 2, scale=0.1)
    )
    assert_mean(posterior(model)["x"][..., 0], (1.5 + 200) / (1.5 + 100), 2.0)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-8, 1e-3])
def test_redundant_margins_at_a_tiny_scale(scale):
    model = independent(x=dist.Gamma(3.0).expand((2, 3)))
    x = posterior(model.constrain(margins, [2, 4, 1, 2, 3], scale=scale), 10000)["x"]
    assert_mean(x[..., 0, 1], 0.7177081, 0.6985496)


@pytest.mark.slow
def test_cost_does_not_grow_as_the_scale_shrinks():
    costs = []
    for scale in 10.0 ** -np.arange(2, 9):
        model = coarea.from_numpyro(parabola).constrain("gap", scale=scale)
        trace = coarea.sample(model, draws=5000, seed=1)
        assert trace.posterior.attrs["lifted"] == "gap"
        assert_mean(trace.posterior.x**2, 0.366, 0.501)
        assert_mean((trace.posterior.gap / scale) ** 2, 1.0)
        costs.append(trace.sample_stats.n_steps.sum().item() / ess(trace.posterior.x))
    assert max(costs) < 2 * min(costs)

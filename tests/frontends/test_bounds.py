"""Mass that lies closer to a bound than floats can tell."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from jax.scipy import stats
from jax.scipy.special import logit
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform
from scipy import special

import coarea
from coarea.target.density import Density
from tests.support import assert_mean, independent, posterior

A, B = 0.03, 0.05
LOGITS = np.array([-2000.0, -100.0, -1.0, 0.0, 2.0, 100.0, 2000.0])


def heights_and_slopes(model, points):
    return jax.jit(jax.vmap(jax.value_and_grad(Density.of(model).log_unconstrained)))(points)


def plain(log_prior, support=constraints.unit_interval):
    return coarea.from_log_density(lambda p: log_prior(p["x"]), {"x": ()}, supports={"x": support})


def with_pymc(kind, *arguments):
    with pm.Model() as model:
        kind("x", *arguments)
    return coarea.from_pymc(model)


def stretched(lower, width):
    return dist.TransformedDistribution(
        dist.Beta(A, B), AffineTransform(lower, width, constraints.unit_interval)
    )


def in_a_scan():
    scan(lambda *_: (None, numpyro.sample("x", dist.Beta(A, B))), None, None, length=1)


BETAS = {
    "numpyro": lambda: independent(x=dist.Beta(A, B)),
    "masked": lambda: independent(x=dist.Beta(A, B).expand((1,)).mask(np.array([True]))),
    "stretched": lambda: independent(x=stretched(0.1, 0.7)),
    "bounds as data": lambda: independent(x=stretched(np.array([-0.3]), np.array([2.1]))),
    "scan": lambda: coarea.from_numpyro(in_a_scan),
    "dirichlet": lambda: independent(x=dist.Dirichlet(np.array([A, B]))),
    "pymc": lambda: with_pymc(pm.Beta, A, B),
    "counts": lambda: plain(
        lambda x: dist.Binomial(2, x).log_prob(1) + (A - 2) * jnp.log(x) + (B - 2) * jnp.log(1 - x)
    ),
    "scipy": lambda: plain(lambda x: stats.beta.logpdf(x, A, B)),
    "logs": lambda: plain(lambda x: (A - 1) * jnp.log(x) + (B - 1) * jnp.log1p(-x)),
    "logit": lambda: plain(lambda x: (A + B - 2) * jnp.log(x) + (1 - B) * logit(x)),
    "odds": lambda: plain(
        lambda x: (A - 1) * jnp.log(x / (1 - x)) + jnp.log((1 - x) ** (A + B - 2))
    ),
}


@pytest.mark.parametrize("name", BETAS)
def test_a_beta_density_holds_at_any_depth(name):
    heights, slopes = heights_and_slopes(BETAS[name](), LOGITS[:, None])
    exact = A * special.log_expit(LOGITS) + B * special.log_expit(-LOGITS)
    np.testing.assert_allclose(heights - heights[3], exact - exact[3], atol=1e-9)
    np.testing.assert_allclose(slopes[:, 0], A - (A + B) * special.expit(LOGITS), atol=1e-9)


@pytest.mark.parametrize(
    "build",
    [
        lambda: independent(x=dist.Gamma(A)),
        lambda: with_pymc(pm.Gamma, A, 1.0),
        lambda: plain(lambda x: stats.gamma.logpdf(x, A, loc=5.0), constraints.greater_than(5.0)),
        lambda: plain(lambda x: stats.gamma.logpdf(2 - x, A), constraints.less_than(2.0)),
    ],
)
def test_a_gamma_density_holds_at_any_depth(build):
    logs = LOGITS[:5]
    heights, slopes = heights_and_slopes(build(), logs[:, None])
    np.testing.assert_allclose(heights, A * logs - np.exp(logs) - special.gammaln(A))
    np.testing.assert_allclose(slopes[:, 0], A - np.exp(logs))


def test_a_bound_that_is_a_parameter():
    def model():
        numpyro.sample("x", stretched(1.0, numpyro.sample("width", dist.LogNormal())))

    points = np.column_stack([np.full(len(LOGITS), 0.3), LOGITS])
    _, slopes = heights_and_slopes(coarea.from_numpyro(model), points)
    np.testing.assert_allclose(slopes[:, 0], -0.3)
    np.testing.assert_allclose(slopes[:, 1], A - (A + B) * special.expit(LOGITS), atol=1e-9)


def test_a_share_of_a_simplex_may_round_to_one():
    model = coarea.from_log_density(
        lambda p: dist.Beta(A, B).log_prob(p["x"][0]), {"x": 2}, supports={"x": constraints.simplex}
    )
    heights, slopes = heights_and_slopes(model, LOGITS[:, None])
    np.testing.assert_allclose(slopes[:-1, 0], A - (A + B) * special.expit(LOGITS[:-1]), atol=1e-9)
    assert heights[-1] < heights[-2]


def test_a_correlation_may_round_to_one():
    _, slopes = heights_and_slopes(independent(x=dist.LKJCholesky(2, A)), LOGITS[:, None])
    np.testing.assert_allclose(slopes[:, 0], -2 * A * np.tanh(LOGITS), atol=1e-9)


def test_new_data_in_a_logarithm_leave_the_program_the_same():
    def scaled(factor):
        return plain(lambda x: jnp.log(x * factor).sum() + jnp.log(factor - x).sum()).program.run

    assert scaled(np.full(2, 3.0)).code == scaled(np.full(2, 4.0)).code


def test_the_tails_of_kumaraswamy_and_of_pymcs_simplex():
    ends = np.array([[-2000.0], [-100.0], [100.0], [2000.0]])
    _, slopes = heights_and_slopes(independent(x=dist.Kumaraswamy(0.5, B)), ends)
    np.testing.assert_allclose(slopes[:, 0], [0.5, 0.5, -B, -B])
    _, slopes = heights_and_slopes(with_pymc(pm.Dirichlet, [A, B]), ends)
    np.testing.assert_allclose(slopes[:, 0], [2 * A, 2 * A, -2 * B, -2 * B])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: jnp.log(jnp.clip(x, 0.4, 0.6)),
        lambda x, y: jnp.log1p(-jnp.minimum(x**y, 1 - 2.0**-52)),
        lambda x, y: (
            y * ((x > 0) + 2 * (x >= 1) + 4 * (x < 0.5) + 8 * jnp.less(-1, -x) + (x * y > 0))
        ),
        lambda x, y: jnp.log(x * y) + jnp.log(y / x),
        lambda x, y: jnp.log(y * x * y) + jnp.log(y * (x - 1) * -y),
        lambda x, y: jnp.log(x + y**2) + jnp.log(1.5 - x) + jnp.log1p(x),
        lambda x, y: jnp.log(jnp.stack([x, 1 - x, 2 + x, y**2, 3.0])) @ np.arange(5.0),
        lambda x, y: jnp.log(jnp.where(y > 0, 1 - x**y, x**y - 1)),
        lambda x, y: jnp.log((x * y) ** 2) + jnp.log(jnp.sqrt(x) * 3),
        lambda x, y: jax.scipy.special.xlogy(y, x) + jax.scipy.special.xlog1py(0.0, -x),
    ],
)
def test_exact_logs_change_nothing_away_from_the_bounds(function):
    model = coarea.from_log_density(
        lambda p: function(p["x"], p["y"]),
        {"x": (), "y": ()},
        supports={"x": constraints.unit_interval},
    )

    def written(point):
        x = jax.nn.sigmoid(point[0])
        return function(x, point[1]) + jnp.log(x * (1 - x))

    points = np.array([[-1.0, 2.0], [1.5, -0.7], [0.1, 0.3]])
    heights, slopes = heights_and_slopes(model, points)
    exact_heights, exact_slopes = jax.jit(jax.vmap(jax.value_and_grad(written)))(points)
    np.testing.assert_allclose(heights, exact_heights)
    np.testing.assert_allclose(slopes[np.isfinite(heights)], exact_slopes[np.isfinite(heights)])


@pytest.mark.slow
def test_sparse_priors_keep_their_means():
    p = posterior(independent(x=dist.Beta(A, B), w=dist.Dirichlet(np.full(5, 0.02))), 2000)
    assert_mean(p["x"], A / (A + B), 0.29)
    assert_mean(p["w"][..., 4], 0.2, 0.1)
    assert ((p["x"] > 0) & (p["x"] < 1)).all()

"""Conditioning effects on their sum tilts the prior of their scale, unless it is kept."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import coarea
from coarea import ImproperError, ModelError
from coarea.compilation import equations
from coarea.planning.gaussian_block import GaussianBlock
from coarea.sampling.strain import extended
from coarea.target.density import Density
from tests.support import assert_mean, posterior

HALF_NORMAL_MEAN = np.sqrt(2 / np.pi)


def effects(hyperprior=None, family=dist.Normal, centre=0.0, y=None):
    def model():
        sigma = numpyro.sample("sigma", hyperprior or dist.HalfNormal())
        b = numpyro.sample("b", family(centre, sigma).expand((4,)))
        numpyro.deterministic("total", b.sum())
        if y is not None:
            numpyro.sample("y", dist.Normal(b, 0.5), obs=y)

    return coarea.from_numpyro(model)


def non_centred():
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    b = numpyro.deterministic("b", sigma * numpyro.sample("z", dist.Normal().expand((4,))))
    numpyro.deterministic("total", b.sum())


def plain():
    return coarea.from_log_density(
        lambda p: (
            dist.HalfNormal().log_prob(p["sigma"])
            + dist.Normal(0, p["sigma"]).log_prob(p["b"]).sum()
            + dist.Gamma(5.0).log_prob(p["other"])
        ),
        {"sigma": (), "b": 4, "other": ()},
        supports=dict.fromkeys(["sigma", "other"], dist.constraints.positive),
        derived={"total": lambda p: p["b"].sum()},
    )


Y = np.array([2.0, -1.0, 0.5, -0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda: effects().constrain("total"),
        lambda: effects().constrain("total", measure="surface"),
        lambda: effects(dist.HalfCauchy(1e6)).constrain("total"),
        lambda: effects(dist.Uniform(0, 10)).constrain("total"),
        lambda: effects(dist.Gamma(0.7)).constrain("total"),
        lambda: effects(family=dist.Laplace).constrain("total"),
        lambda: effects(
            family=lambda m, v: dist.Normal(m, v**0.5), hyperprior=dist.Gamma(0.5)
        ).constrain("total"),
        lambda: effects(centre=0.25).constrain("total", 1.0),
        lambda: effects(y=Y).constrain("total"),
        lambda: coarea.from_numpyro(non_centred).constrain("total"),
        lambda: plain().constrain("total"),
    ],
)
def test_an_improper_tilt_is_refused(model):
    with pytest.raises(ImproperError, match=r"prior of 'sigma'.*keep=\('sigma',\)"):
        coarea.sample(model(), seed=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::coarea.SamplingWarning")
@pytest.mark.parametrize(
    "model",
    [
        lambda: effects(dist.Gamma(1.01)).constrain("total"),
        lambda: effects(dist.LogNormal(0, 10)).constrain("total"),
        lambda: effects().constrain("total", 0.01),
        lambda: effects().constrain("total", scale=1e-8),
        lambda: coarea.from_numpyro(non_centred).constrain("total", measure="surface"),
    ],
)
def test_a_proper_tilt_is_not(model):
    assert np.isfinite(posterior(model(), 10, warmup=10)["sigma"]).all()


@pytest.mark.slow
def test_a_gamma_prior_loses_one_power():
    assert_mean(posterior(effects(dist.Gamma(1.2)).constrain("total"), 20_000)["sigma"], 0.2, 1.2)


@pytest.mark.parametrize(("scale", "exact"), [(0.1, 0.321), (0.01, 0.206), (0.001, 0.150)])
def test_the_soft_tilt(scale, exact):
    sigma = posterior(effects().constrain("total", scale=scale), 10_000)["sigma"]
    assert_mean(sigma, exact, HALF_NORMAL_MEAN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "value", "scale"),
    [
        (effects, 0.0, None),
        (effects, 3.0, None),
        (effects, 3.0, 0.5),
        (effects, 0.0, 1e-3),
        (plain, 0.0, None),
        (lambda: coarea.from_numpyro(non_centred), 3.0, None),
    ],
)
def test_keep_returns_the_hyperprior_with_defaults(model, value, scale):
    trace = coarea.sample(model().constrain("total", value, scale=scale, keep=("sigma",)), seed=1)
    sigma, b = trace.posterior["sigma"].values, trace.posterior["b"].values
    assert not trace.sample_stats["diverging"].any()
    assert trace.sample_stats["constraint_residual"].max() < 1e-12
    assert_mean(sigma, HALF_NORMAL_MEAN, 0.321)
    assert_mean(sigma < 0.1, 2 * stats.norm.cdf(0.1) - 1, 0.0)
    assert_mean(((b[..., 0] - b[..., 1]) / sigma) ** 2, 2.0, 1.0)
    if scale:
        gain = 4 * sigma**2 / (4 * sigma**2 + scale**2)
        assert_mean((b.sum(-1) - gain * value) ** 2 / (gain * scale**2), 1.0, 0.0)
    else:
        np.testing.assert_allclose(b.sum(-1), value, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("other_measure", ["conditional", "surface"])
def test_data_update_a_kept_prior_as_usual(other_measure):
    """The second constraint is loose enough to change nothing but how `keep` is reduced."""
    model = effects(y=Y).constrain("total", keep="sigma")
    model = model.constrain("sigma", scale=1e4, measure=other_measure)
    grid = np.linspace(0, 8, 8001)
    variance = grid**2 + 0.25
    weights = stats.norm.pdf(grid) * variance**-1.5 * np.exp(-4 * Y.var() / (2 * variance))
    exact = np.average(grid, weights=weights)
    assert_mean(posterior(model, init={"sigma": 1.0, "b": Y - Y.mean()})["sigma"], exact, 0.798)


@pytest.mark.slow
def test_a_gaussian_mean_is_conditioned_with_the_effects():
    def model():
        sigma, mu = numpyro.sample("sigma", dist.HalfNormal()), numpyro.sample("mu", dist.Normal())
        numpyro.sample("b", dist.Normal(mu, sigma).expand((4,)))

    p = posterior(coarea.from_numpyro(model).constrain(lambda p: p["b"].mean(), 2, keep=["sigma"]))
    assert_mean(p["sigma"], HALF_NORMAL_MEAN)
    assert_mean(p["mu"] - 2 / (1 + p["sigma"] ** 2 / 4), 0.0, 0.1)


@pytest.mark.slow
def test_redundant_rows_with_keep():
    def model():
        numpyro.sample(
            "b", dist.Normal(0, numpyro.sample("sigma", dist.HalfNormal())).expand((3, 3))
        )

    constrained = coarea.from_numpyro(model).constrain(lambda p: p["b"].sum(0), keep="sigma")
    p = posterior(constrained.constrain(lambda p: p["b"].sum(1), keep="sigma"))
    assert_mean(p["sigma"], HALF_NORMAL_MEAN)
    assert_mean((p["b"][..., 0, 0] / p["sigma"]) ** 2, 4 / 9, 2 / 3)
    with pytest.raises(coarea.InfeasibleError, match="contradict each other"):
        coarea.sample(constrained.constrain(lambda p: p["b"].sum(1), 1.0, keep="sigma"))


def two_scales():
    widths = numpyro.sample("sigma", dist.HalfNormal().expand((2,)))
    numpyro.deterministic("total", numpyro.sample("b", dist.Laplace(0, widths)).sum())


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (effects, {"keep": "tau"}, ModelError, "'tau'.*Known names: b, sigma"),
        (effects, {"quantity": "sigma"}, coarea.InfeasibleError, "'sigma' has no solution"),
        (lambda: coarea.from_numpyro(two_scales), {}, ModelError, "not Gaussian.*single scalar"),
    ],
)
def test_keep_refuses_elsewhere(model, options, error, message):
    options = {"quantity": "total", "value": 4.0, "keep": "sigma"} | options
    with pytest.raises(error, match=message):
        coarea.sample(model().constrain(**options), seed=1)


@pytest.mark.slow
def test_one_scalar_is_kept_under_a_curved_constraint():
    def scaled():
        sigma = numpyro.sample("sigma", dist.LogNormal(-0.5, 0.5))
        b = numpyro.sample("b", dist.Normal(0, sigma).expand((3,)))
        numpyro.deterministic("norm", jnp.linalg.norm(b))

    model = coarea.from_numpyro(scaled).constrain("norm", 2.0, keep="sigma")
    p = posterior(model)
    assert np.allclose(p["norm"], 2.0)
    assert_mean(np.log(p["sigma"]), -0.5, -0.2)
    assert_mean((np.log(p["sigma"]) + 0.5) ** 2, 0.25, 0.15)
    assert model.settled.laws[0].error < 0.01
    assert extended(model.settled, p) is None

    # Far beyond the first estimate, the term must still be minus the log of a Maxwell density.
    terms = Density.of(extended(model.settled, {"sigma": np.full((1, 1), 50.0)})).log_terms
    misfits = [
        terms(np.array([np.log(x), 1, 1, 1]))[0]["prior kept of sigma"] - 3 * np.log(x) - 2 / x**2
        for x in (1.0, 30.0, 50.0, 80.0)
    ]
    assert np.ptp(misfits) < 0.05


def test_correlated_effects_need_nothing_larger_than_their_covariance():
    def correlated():
        sigma = numpyro.sample("sigma", dist.HalfNormal())
        b = numpyro.sample("b", dist.MultivariateNormal(0.0, sigma**2 * (np.eye(12) + 1)))
        numpyro.deterministic("total", b.sum())

    model = coarea.from_numpyro(correlated).constrain("total", keep="sigma")
    density = Density.of(GaussianBlock(model, np.random.default_rng(0)).non_centred())
    gradient = jax.make_jaxpr(jax.grad(density.log_unconstrained))(np.zeros(13))
    assert max(x.aval.size for step in equations(gradient.jaxpr) for x in step.outvars) <= 13**2

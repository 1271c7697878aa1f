"""Mass that lies within rounding of a bound."""

import jax
import numpy as np
import pytest
from scipy.special import betainc, expit, gammainc, log_expit

import coarea
from coarea.target.density import Density
from tests.support import assert_mean

UNIT = "parameters { real<lower=0, upper=1> p; }"
# Each is Beta(0.03, 0.05) in inv_logit of its one coordinate.
BETAS = {
    "a statement": UNIT + "model { p ~ beta(0.03, 0.05); }",
    "the complement": UNIT + "model { 1 - p ~ beta(0.05, 0.03); }",
    "a mean and a size": UNIT + "model { p ~ beta_proportion(0.375, 0.08); }",
    "by hand": UNIT + "model { target += -0.97 * log(p) - 0.95 * log1m(p); }",
    "with counts": UNIT + "model { p ~ beta(0.03, 0.05); {0, 0} ~ binomial(0, p); }",
    "in a mixture": UNIT
    + "model { target += log_mix(0.3, beta_lpdf(p | 0.03, 0.05), beta_lpdf(1 - p | 0.05, 0.03)); }",
    "in a branch": UNIT + "model { if (p > -1) p ~ beta(0.03, 0.05); }",
    "other bounds": "parameters { real<lower=0.1, upper=0.7> x; }"
    "model { (x - 0.1) / (0.7 - 0.1) ~ beta(0.03, 0.05); }",
    "bounds that vary": "parameters { vector<lower=[0.1, 1]', upper=[0.7, 3]'>[2] x; }"
    "model { (x - [0.1, 1]') ./ [0.6, 2]' ~ beta([0.03, 1], [0.05, 1]); }",
    "a function": "functions { real f_lpdf(real x) { return beta_lupdf(x | 0.03, 0.05); } }"
    "parameters { array[1] vector<lower=0, upper=1>[1] p; } model { for (x in p) x[1] ~ f(); }",
    "a link": "parameters { real u; } transformed parameters { real p = inv_logit(u); }"
    "model { p ~ beta(0.03, 0.05); target += log(p) + log(1 - p); }",
    "a simplex": "parameters { simplex[2] p; } model { p ~ dirichlet([0.03, 0.05]'); }",
    "a share of a simplex": "parameters { simplex[2] p; } model { p[1] ~ beta(0.03, 0.05); }",
}


def changes(model, points):
    """Of the log density from the origin, and its slopes, along the first coordinate."""
    density = Density.of(model)
    points = np.array([0.0, *points])[:, None] * np.eye(1, density.layout.size)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(density.log_unconstrained)))(points)
    return values[1:] - values[0], slopes[1:, 0]


@pytest.mark.parametrize("case", BETAS)
def test_the_density_is_exact_where_the_value_rounds_to_its_bound(case, load):
    u = np.array([-600.0, -40, -3, 3, 30, 40, 600])
    values, slopes = changes(load(BETAS[case]), u)
    assert np.allclose(values, 0.03 * log_expit(u) + 0.05 * log_expit(-u) + 0.08 * np.log(2))
    assert np.allclose(slopes, 0.03 * expit(-u) - 0.05 * expit(u))


@pytest.mark.parametrize(
    "code",
    [
        "parameters { real<lower=0> x; } model { x ~ gamma(0.001, 1); }",
        "parameters { real<upper=5> x; } model { 5 - x ~ gamma(0.001, 1); }",
    ],
)
def test_a_small_shape_keeps_what_underflows(code, load):
    u = np.array([-3000.0, -40, 1])
    values, slopes = changes(load(code), u)
    assert np.allclose(values, 0.001 * u - np.exp(u) + 1)
    assert np.allclose(slopes, 0.001 - np.exp(u))


def test_a_link_may_be_exactly_zero(load):
    model = load("""
    parameters { real u; }
    model {
      vector[2] w = exp(u + [0, negative_infinity()]');
      for (k in 1:2) if (w[k] > 0) target += log(w[k]);
    }""")
    assert np.allclose(changes(model, [2.0]), [[2.0], [1.0]])


def test_a_correlation_may_round_to_one(load):
    model = load("parameters { cholesky_factor_corr[2] L; } model { L ~ lkj_corr_cholesky(0.02); }")
    u = np.array([-300.0, 1, 25])
    assert np.allclose(changes(model, u)[0], -0.04 * np.log(np.cosh(u)))


@pytest.mark.slow
def test_sparse_distributions_are_sampled_whole(load):
    model = load("""
    parameters { real<lower=0, upper=1> p; simplex[4] w; real<lower=0> g; }
    model { p ~ beta(0.03, 0.03); w ~ dirichlet(rep_vector(0.02, 4)); g ~ gamma(0.01, 1); }
    generated quantities { real first = w[1] * p; }""")
    trace = coarea.sample(model, draws=4000, seed=1)
    draws = {name: x.values for name, x in trace.posterior.data_vars.items()}
    assert_mean(draws["p"], 0.5, 0.4)
    assert_mean(draws["p"] < 1e-20, betainc(0.03, 0.03, 1e-20), 0)
    assert_mean(draws["w"][..., 3], 0.25, 0.15)
    assert_mean(draws["w"][..., 3] < 1e-30, betainc(0.02, 0.06, 1e-30), 0)
    assert_mean(draws["g"] < 1e-100, gammainc(0.01, 1e-100), 0)
    assert np.allclose(draws["first"], draws["w"][..., 0] * draws["p"])
    assert model.program.verify(draws) == []

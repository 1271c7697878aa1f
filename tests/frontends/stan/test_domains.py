"""A built-in function outside its domain rejects the point, wherever it is called."""

import jax
import numpy as np
import pytest
from scipy import stats

import coarea
from coarea.target.density import Density

# Each program has a density for s < 8 only, which is beyond the points that loading tries.
BELOW_EIGHT = {
    "a tail": "model { target += gamma_lccdf(8 - s | 2, 1); }",
    "a subtracted density": "model { target += -exponential_lpdf(8 - s | 1); }",
    "a mixture": "model { target += log_mix(0.5, exponential_lpdf(8 - s | 1), -1); }",
    "an unused quantity": "transformed parameters { real t = log1m(s / 8); }",
    "an unused element": "model { target += acosh([2, 9 - s])[1]; }",
    "a location": "model { 1 ~ normal(lbeta(8 - s, 1), 0.001); }",
    "a NaN": "transformed parameters { real t = Phi(sqrt(8 - s)); }",
    "a matrix": "transformed parameters { matrix[1, 1] L = cholesky_decompose([[8 - s]]); }",
    "a recurrence": "model { real m = s; for (t in 1:9) { real z = log1m(m / 16); m = m + 1; } }",
    "a branch": "model { real t; if (s > 8 || s < 1) t = lchoose(1 - s, 0); }",
}


def log_densities(model, points):
    return jax.jit(jax.vmap(Density.of(model).log_unconstrained))(np.array(points)[:, None])


@pytest.mark.parametrize("case", BELOW_EIGHT)
def test_a_function_outside_its_domain_rejects_the_point(case, load):
    values = log_densities(load("parameters { real s; }" + BELOW_EIGHT[case]), [0.5, 7.9, 8.1])
    assert np.isfinite(values[:2]).all()
    assert values[2] == -np.inf


def test_a_component_outside_its_support_only_drops_out(load):
    code = "target += log_sum_exp(weibull_lpdf(s | 1.5, 1), normal_lpdf(s | 0, 1));"
    density = Density.of(load(f"parameters {{ real s; }} model {{ {code} }}")).log_unconstrained
    value, slope = jax.jit(jax.value_and_grad(density))(np.array([-2.0]))
    assert (value, slope[0]) == pytest.approx((stats.norm.logpdf(2), 2))


def test_domains_that_the_declarations_ensure_add_no_term(load):
    program = load("""
    parameters { real<lower=0, upper=1> p; vector<lower=0>[2] s; real x; }
    transformed parameters {
      real a = log1m(p) + log1p(x^2) + lbeta(s[1], p * s[2]) + normal_lpdf(x | 2 * x, sqrt(sum(s)));
      real b = log1m(s[1] / 100);
    }""").program
    assert program.run.types.terms.keys() == program.sources.keys() == {"domain (line 5)"}


def test_the_domain_of_a_likelihood_does_not_cut_the_prior(load):
    code = """
    functions { real late_lpdf(real y, real s) { return exponential_lpdf(y - s | 1); } }
    data { array[2] real y; } parameters { real s; }
    model { s ~ std_normal(); for (n in 1:2) y[n] ~ late(s); }"""
    model = load(code, {"y": [3.0, 4.0]})
    assert log_densities(model, [3.5]) == -np.inf
    assert log_densities(model.prior(), [3.5]) == pytest.approx(stats.norm.logpdf(3.5))


def test_data_outside_a_domain_are_named(load):
    with pytest.raises(coarea.ModelError, match="stan:2: an argument of 'log1m' is outside"):
        load("parameters { real s; }\nmodel { real t = log1m(2); s ~ std_normal(); }")

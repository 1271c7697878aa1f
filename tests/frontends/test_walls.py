"""Limits that a Stan or PyMC model states itself become bounds."""

import itertools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import coarea
from coarea.planning.stated import with_stated_bounds
from tests.support import assert_mean, posterior

PAIR = "parameters { real x; real y; }"
PRIORS = "x ~ normal(4, 1); y ~ normal(8, 1);"
WINDOWS = [
    f"{PAIR} transformed parameters {{ real<lower=6.5, upper=7.5> z = x + y; }}",
    f"{PAIR} model {{ {PRIORS} x + y ~ uniform(6.5, 7.5); }}",
    f'{PAIR} model {{ {PRIORS} if (x + y < 6.5 || x + y > 7.5) reject("outside"); }}',
    f"{PAIR} model {{ {PRIORS} if (abs(x + y - 7) > 0.5) target += negative_infinity(); }}",
]


def from_code(code, folder):
    (path := folder / "model.stan").write_text(code)
    return coarea.from_stan(path)


@pytest.mark.parametrize("code", WINDOWS)
def test_a_stan_window_is_a_bound(code, tmp_path):
    bounded = with_stated_bounds(from_code(code, tmp_path))
    for total, is_inside in (6.4, False), (7.0, True), (7.6, False):
        free = {"x": np.array(total - 5), "y": np.array(5.0)}
        assert all(x.holds(bounded.program.values(free)) for x in bounded.bounds) == is_inside
        assert np.isfinite(sum(x.sum() for x in bounded.log_terms(free)[0].values()))


@pytest.mark.slow
def test_a_uniform_statement_bounds_a_parameter(tmp_path):
    code = (
        "parameters { real<lower=0> s; real m; } model { s ~ uniform(0, 100); m ~ normal(0, 1); }"
    )
    assert_mean(posterior(from_code(code, tmp_path), 1000)["s"], 50)


@pytest.mark.slow
def test_stan_and_pymc_parameters_reflect_in_their_declared_limits(tmp_path):
    import pymc as pm

    code = "parameters { vector<lower=0, upper=[1, 2, 3]'>[3] v; }"
    with pm.Model() as boxed:
        pm.Uniform("v", 0, np.array([1.0, 2, 3]))
    for model in from_code(code, tmp_path), coarea.from_pymc(boxed):
        trace = coarea.sample(model.constrain(lambda p: p["v"].sum(), 1), seed=1)
        assert trace.attrs["solver"] == "reflection"
        assert_mean(trace.posterior["v"][..., 2] ** 2, 1 / 6)


@pytest.mark.slow
def test_a_potential_is_a_bound():
    import pymc as pm

    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("above", pm.math.log(pm.math.switch(x > 2, 1, 0)))
        pm.Potential("below", pm.math.switch(x < 3, 0, -np.inf))
    assert_mean(posterior(coarea.from_pymc(model), 1000)["x"], stats.truncnorm(2, 3).mean())


def test_data_may_choose_the_elements_and_the_sides(tmp_path):
    import pymc as pm

    def masked():
        x = numpyro.sample("x", dist.Normal().expand((3,)))
        numpyro.sample("above", dist.Uniform(0, 9).mask(y == 1), obs=x)
        numpyro.sample("below", dist.Uniform(-9, 0).mask(y == 0), obs=x)

    y = np.array([1, 0, 1])
    with pm.Model() as probit:
        pm.Potential(
            "signs", pm.math.switch(pm.math.eq(pm.Normal("x", shape=3) > 0, y), 0, -np.inf)
        )
    code = """parameters { vector[3] x; } model { x ~ std_normal(); array[3] int y = {1, 0, 1};
    for (i in 1:3) if ((y[i] == 1 && x[i] < 0) || (y[i] == 0 && x[i] > 0)) reject("sign"); }"""
    for model in coarea.from_numpyro(masked), coarea.from_pymc(probit), from_code(code, tmp_path):
        bounded = with_stated_bounds(model)
        for signs in itertools.product([-1.0, 1.0], repeat=3):
            values = bounded.program.values({"x": np.array(signs)})
            assert all(x.holds(values) for x in bounded.bounds) == (signs == (1, -1, 1))

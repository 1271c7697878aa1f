"""One problem through all four front ends."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from numpyro.distributions import constraints
from scipy import stats

import coarea
from tests.support import assert_mean

STAN = """
parameters { vector<lower=0>[2] rate; }
transformed parameters { real total = sum(rate); }
model { rate ~ gamma([2, 3], 1); 4 ~ poisson(rate[1]); }
"""
SHAPES = np.array([2.0, 3.0])


def with_jax(_):
    return coarea.from_log_density(
        lambda p: dist.Gamma(SHAPES).log_prob(p["rate"]).sum(),
        {"rate": 2},
        supports={"rate": constraints.positive},
        derived={"total": lambda p: p["rate"].sum()},
        log_likelihood=lambda p: dist.Poisson(p["rate"][0]).log_prob(4),
    )


def with_numpyro(_):
    def model():
        rate = numpyro.sample("rate", dist.Gamma(SHAPES))
        numpyro.deterministic("total", rate.sum())
        numpyro.sample("count", dist.Poisson(rate[0]), obs=4)

    return coarea.from_numpyro(model)


def with_pymc(_):
    with pm.Model() as model:
        rate = pm.Gamma("rate", SHAPES, 1)
        pm.Deterministic("total", rate.sum())
        pm.Poisson("count", rate[0], observed=4)
    return coarea.from_pymc(model)


def with_stan(folder):
    (folder / "rates.stan").write_text(STAN)
    return coarea.from_stan(folder / "rates.stan")


@pytest.mark.parametrize("build", [with_jax, with_numpyro, with_pymc, with_stan])
def test_two_rates_given_their_total(build, tmp_path):
    trace = coarea.sample(build(tmp_path).constrain("total", 5.0), draws=4000, seed=1)
    first = np.linspace(0, 5, 2001)
    prior = first * (5 - first) ** 2
    exact = np.average(first, weights=prior * first**4 * np.exp(-first))
    assert_mean(trace.posterior["rate"][..., 0], exact, np.average(first, weights=prior))


@pytest.mark.slow
def test_the_analyses_take_a_pymc_model():
    """The total is Gamma(5, 1) under the prior."""
    model = with_pymc(None)
    report = coarea.conflict(model.constrain("total", 5.0), seed=1)
    assert abs(report.log_evidence - stats.gamma(5).logpdf(5)) < 4 * report.log_evidence_se < 0.15
    wanted = model.set_prior("total", dist.Gamma(9.0, 3.0)).prior()
    profile = coarea.free_energy(wanted, "total", [2.0, 4.0], seed=1, draws=100)
    miss = abs(profile["mean_force"] - (3 - 8 / profile["total"]))
    assert (miss < 4 * profile["mean_force_se"] + 0.02).all()

"""Observed normal sites are soft constraints."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import coarea
from coarea.planning import stages
from tests.support import assert_mean


def funnel(scale):
    v, x = numpyro.sample("v", dist.Normal(0, 3)), numpyro.sample("x", dist.Normal())
    numpyro.sample("y", dist.Normal(jnp.exp(v / 2) * x, scale), obs=np.ones(1))


def first_target(model, method="auto"):
    return coarea.prepare(model, seed=0, method=method).reduction.target


@pytest.mark.slow
def test_a_tight_observation_is_lifted_with_no_change_to_the_model():
    model = coarea.from_numpyro(funnel, 1e-6)
    trace = coarea.sample(model, draws=4000, seed=1, log_likelihood=True)
    v = np.linspace(-10, 20, 3001)
    prior = np.exp(-(v**2) / 18 - np.exp(-v) / 2)
    exact = np.average(v, weights=prior * np.exp(-v / 2))
    assert_mean(trace.posterior["v"], exact, np.average(v, weights=prior))
    assert_mean(trace.log_likelihood["y"][..., 0], -np.log(1e-6 * np.sqrt(2 * np.pi)) - 0.5)
    assert (trace.attrs["lifted"], trace.attrs["constraints"]) == ("y", "")
    assert set(trace.posterior.data_vars) == {"v", "x"}
    assert trace.observed_data["y"].values.tolist() == [1.0]
    assert not model.constraints
    assert not first_target(model.prior(), "manifold").rank
    assert not first_target(model, "penalty").rank


@pytest.mark.slow
def test_an_unknown_scale_keeps_its_normaliser():
    def model():
        sigma = numpyro.sample("sigma", dist.LogNormal())
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), sigma), obs=0.5)

    trace = coarea.sample(coarea.from_numpyro(model), draws=4000, method="manifold", seed=1)
    u = np.linspace(-8, 8, 1601)
    variance = 1 + np.exp(2 * u)
    weights = np.exp(-(u**2) / 2 - 0.125 / variance) / np.sqrt(variance)
    assert trace.attrs["lifted"] == "y"
    assert_mean(np.log(trace.posterior["sigma"]), np.average(u, weights=weights), 0.0)


@pytest.mark.slow
def test_only_the_tight_sum_is_eliminated_beside_a_regression():
    rng = np.random.default_rng(0)
    design, y = rng.standard_normal((500, 10)), rng.standard_normal(500)

    def model():
        b = numpyro.sample("b", dist.Normal().expand([10]))
        numpyro.sample("y", dist.Normal(design @ b), obs=y)
        sigma = numpyro.sample("sigma", dist.LogNormal())
        numpyro.sample("direct", dist.Normal(b, sigma), obs=y[:10])
        numpyro.sample("total", dist.Normal(0, 1e-3), obs=b.sum())

    target = first_target(coarea.from_numpyro(model).prior())
    assert (target.solver, target.rank) == ("eliminated, dense", 1)
    assert first_target(coarea.from_numpyro(model)).rank == 1


@pytest.mark.slow
def test_many_observations_are_lifted_only_if_nuts_is_slow():
    def product(scale):
        a, b = numpyro.sample("a", dist.Normal()), numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(a * b, scale), obs=np.ones(20))

    assert first_target(coarea.from_numpyro(product, np.full(20, 1e-3))).solver == "Woodbury"
    assert first_target(coarea.from_numpyro(product, np.full(20, 5.0))).solver == "none"


def test_an_ordinary_likelihood_is_not_even_restated(monkeypatch):
    monkeypatch.setattr(stages, "restated", None)
    assert not first_target(coarea.from_numpyro(funnel, 3.0)).rank


@pytest.mark.parametrize(
    "changed", [handlers.mask(funnel, mask=False), handlers.scale(funnel, scale=2.0)]
)
def test_masked_and_scaled_sites_are_neither_normal_nor_proper(changed):
    program = coarea.from_numpyro(changed, 1.0).program
    assert not program.run.types.normals
    assert not program.proper
    assert coarea.from_numpyro(funnel, 1.0).program.proper == {"v", "x"}


def test_a_model_that_cannot_be_lifted_is_sampled_as_written():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.floor(x / 100 + 0.5)), obs=0.0)

    assert not first_target(coarea.from_numpyro(model), "manifold").rank


def test_generated_variables_and_labels_reach_the_trace():
    def generate(draws, seed):
        return {"pair": np.stack([draws["v"], draws["x"]], -1), "other": draws["v"]}

    model = coarea.from_numpyro(funnel, 1e-6)
    labels = {"dims": {"pair": ("part",)}, "coords": {"part": np.array(["v", "x"], object)}}
    model = replace(model, program=replace(model.program, generate=generate, **labels))
    posterior = coarea.sample(model, draws=2000, seed=1, var_names=["x", "pair"]).posterior
    assert set(posterior.data_vars) == {"x", "pair"}
    np.testing.assert_array_equal(posterior["pair"].sel(part="x"), posterior["x"])
    with pytest.raises(coarea.ModelError, match="Did you mean 'pair'"):
        coarea.sample(model, var_names="pairs")

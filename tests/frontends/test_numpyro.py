import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy

import coarea
from coarea import ModelError
from coarea.target.density import Density
from tests.support import assert_mean, independent, posterior


def zoo():
    top = numpyro.sample("top", dist.LogNormal())
    numpyro.sample("below", dist.Uniform(0, top))
    numpyro.sample("ordered", dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,)))
    numpyro.sample("cholesky", dist.LKJCholesky(3, 2.0))
    numpyro.sample("centred", dist.ZeroSumNormal(top, (4,)))
    with numpyro.plate("group", 2):
        numpyro.sample("shares", dist.Dirichlet(np.arange(1.0, 4.0)))
        with numpyro.handlers.reparam(config={"effect": LocScaleReparam(0)}):
            effect = numpyro.sample("effect", dist.Normal(1, top))
        numpyro.sample("count", dist.Poisson(jnp.exp(effect)), obs=np.array([1, 4]))
    numpyro.factor("tilt", -top)

    def step(last, _):
        level = numpyro.sample("level", dist.Uniform(0, 1 + last))
        return level, level

    scan(step, top, None, length=3)


def test_the_density_is_numpyros_own():
    density = Density.of(coarea.from_numpyro(zoo))
    point = np.random.default_rng(0).standard_normal(density.layout.size)
    expected = -potential_energy(zoo, (), {}, density.layout.unravel(jnp.asarray(point)))
    assert density.log_unconstrained(point) == pytest.approx(float(expected))


def test_order_statistics_given_their_sum():
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
        numpyro.factor("normal", -0.5 * x @ x)

    x = posterior(coarea.from_numpyro(model).constrain(lambda p: p["x"].sum(), 2.0))["x"]
    assert_mean(x[..., 1], 1 + 1 / np.sqrt(np.pi), 1.0)


def test_linear_algebra_in_a_model():
    model = independent(c=dist.LKJ(3, 1.0)).constrain(lambda p: p["c"][0, 1], 0.5)
    c = posterior(model, 2000)["c"]
    assert_mean(c[..., 0, 2] ** 2, 1 / 4)  # Uniform on an ellipse, whatever its tilt.


def grouped(y):
    mu = numpyro.sample("mu", dist.Normal())
    numpyro.factor("tilt", mu)
    numpyro.sample("about_mu", dist.Normal(), obs=mu)
    with numpyro.plate("group", 2):
        effect = numpyro.sample("effect", dist.Normal(mu))
        numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        with numpyro.plate("unit", 3):
            numpyro.sample("y", dist.Normal(effect), obs=y)
        numpyro.deterministic("twice", 2 * effect)


def test_plates_become_dimensions_and_only_data_is_likelihood():
    y = np.full((3, 2), 5.0)
    model = coarea.from_numpyro(grouped, y)
    trace = coarea.sample(model, seed=1)
    assert trace.posterior["shares"].dims == ("chain", "draw", "group", "shares_dim_1")
    assert trace.posterior["twice"].dims == ("chain", "draw", "group")
    assert list(trace.observed_data.data_vars) == ["y"]
    assert trace.observed_data["y"].dims == ("unit", "group")
    np.testing.assert_array_equal(trace.observed_data["y"], y)
    assert_mean(trace.posterior["mu"], (1 + 2 * 5 * 0.75) / (2 + 2 * 0.75), 0.5)

    prior = coarea.sample(model.constrain(lambda p: p["effect"][0] - p["mu"], 1).prior(), seed=1)
    assert_mean(prior.posterior["mu"], 0.5, 0.0)
    assert_mean(prior.posterior["effect"][..., 0], 1.5, 0.5)
    assert "observed_data" not in prior.children


def test_names_that_a_tree_cannot_hold():
    def model():
        numpyro.sample("draw", dist.Normal())
        with numpyro.handlers.scope(prefix="inner"), numpyro.plate("unit", 2):
            numpyro.sample("x", dist.Normal())

    model = coarea.from_numpyro(model)
    trace = coarea.reweight(coarea.sample(model, seed=1), model, model)
    assert list(trace.posterior.data_vars) == ["draw_", "inner::x"]
    assert trace.posterior["inner::x"].dims == ("chain", "draw", "inner::unit")


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)


@pytest.mark.parametrize(
    "y", [[1, 2], [1.0, 2.0], np.float32([1, 2]), pd.Series([1, 2]), jnp.array([1, 2])]
)
def test_data_of_any_kind(y):
    assert_mean(posterior(coarea.from_numpyro(location, y=y), 1000)["mu"], 1.0, 0.0)


def test_a_model_keeps_the_data_it_was_built_with():
    y = np.array([1.0, 2.0])
    model = coarea.from_numpyro(location, y)
    y += 3
    assert_mean(posterior(model, 1000)["mu"], 1.0, 3.0)
    assert_mean(posterior(coarea.from_numpyro(location, y), 1000)["mu"], 3.0, 1.0)


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


def branching():
    if numpyro.sample("x", dist.Normal()) > 0:
        numpyro.factor("f", 1.0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: numpyro.sample("k", dist.Poisson(1.0)), "'k' is discrete"),
        (lambda: numpyro.sample("v", dist.ProjectedNormal(np.ones(3))), "'v'.*no bijector"),
        (lambda: None, "nothing to sample"),
        (subsampled, "'rows' subsamples"),
        (branching, "JAX cannot trace the NumPyro model 'branching'"),
        (location, "'location' failed with TypeError"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ModelError, match=message):
        coarea.from_numpyro(model)

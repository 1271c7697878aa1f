import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import constrain_fn, potential_energy
from scipy import stats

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
    with handlers.substitute(data={"preset": 1.0}):
        numpyro.sample("preset", dist.Beta(2.0, top))

    def step(last, _):
        level = numpyro.sample("level", dist.Uniform(0, 1 + last))
        return level, level

    scan(step, top, None, length=3)


def test_the_density_and_the_values_are_numpyros_own():
    model = coarea.from_numpyro(zoo)
    density, layout = Density.of(model), model.program.layout

    @jax.jit
    def both(point):
        free, values = layout.unravel(point), density.values(point)
        ours = (
            density.log_unconstrained(point),
            values,
            model.program.unconstrain({name: values[name] for name in free}),
        )
        theirs = -potential_energy(zoo, (), {}, free), constrain_fn(zoo, (), {}, free, True), free
        return ours, theirs

    jax.tree.map(
        np.testing.assert_allclose, *both(np.random.default_rng(0).normal(size=layout.size))
    )


@pytest.mark.filterwarnings("ignore:scan")
def test_a_reverse_scan_is_stacked_as_numpyro_stacks_it():
    def model():
        def step(last, top):
            level = numpyro.sample("level", dist.Uniform(top - 1, top + last))
            return 0.01 * level, None

        scan(step, 0.0, np.array([1.0, 11.0, 21.0]), reverse=True)

    built = coarea.from_numpyro(model)
    point = np.array([0.3, -1.0, 0.5])
    values = Density.of(built).values(point)
    drawn = handlers.trace(handlers.seed(model, 0)).get_trace()["level"]["value"]
    np.testing.assert_allclose(values["level"], drawn, atol=1.3)
    np.testing.assert_allclose(built.program.unconstrain(values)["level"], point)


@pytest.mark.parametrize("kind", [dist.Normal, dist.LogNormal])
def test_an_obs_mask_leaves_a_proper_density(kind):
    def model():
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("rows", 2):
            y, is_seen = np.array([2.0, np.nan]), np.array([True, False])
            numpyro.sample("y", kind(mu), obs=y, obs_mask=is_seen)

    height = jax.jit(Density.of(coarea.from_numpyro(model)).log_unconstrained)
    mu, unused, missing = point = np.array([0.3, -1.2, 0.8])
    exact = stats.norm.logpdf([mu, unused, missing - mu]).sum() + kind(mu).log_prob(2.0)
    assert height(point) == pytest.approx(exact)


def test_a_key_is_the_one_that_numpyros_samplers_give():
    def model():
        shift = numpyro.param("shift", jax.random.normal)
        numpyro.sample("x", dist.Normal(shift + jax.random.uniform(numpyro.prng_key())))

    key = jax.random.key(0)
    exact = stats.norm.logpdf(jax.random.normal(key) + jax.random.uniform(key))
    height = jax.jit(Density.of(coarea.from_numpyro(model)).log_unconstrained)
    assert height(np.zeros(1)) == pytest.approx(exact)


@pytest.mark.parametrize(
    ("handler", "weight"), [(handlers.scale(scale=2.0), 2), (handlers.mask(mask=False), 0)]
)
def test_a_weight_on_a_bounded_site_spares_its_jacobian_and_says_so(handler, weight):
    def model(prior):
        with handler:
            numpyro.sample("x", prior)

    coarea.from_numpyro(model, dist.Normal())
    with pytest.warns(coarea.SamplingWarning, match="'x', whose support is bounded"):
        density = Density.of(coarea.from_numpyro(model, dist.Exponential()))
    assert jax.jit(density.log_unconstrained)(np.ones(1)) == pytest.approx(1 - weight * np.e)


@pytest.mark.slow
def test_order_statistics_given_their_sum():
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
        numpyro.factor("normal", -0.5 * x @ x)

    x = posterior(coarea.from_numpyro(model).constrain(lambda p: p["x"].sum(), 2.0))["x"]
    assert_mean(x[..., 1], 1 + 1 / np.sqrt(np.pi), 1.0)


@pytest.mark.slow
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


@pytest.mark.slow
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


def nested_scans():
    def inner(*_):
        return None, numpyro.sample("x", dist.Normal())

    scan(lambda *_: scan(inner, None, None, length=2), None, None, length=3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: numpyro.sample("k", dist.Poisson(1.0)), "'k' is discrete"),
        (lambda: numpyro.sample("v", dist.ProjectedNormal(np.ones(3))), "'v'.*no bijector"),
        (lambda: None, "nothing to sample"),
        (subsampled, "'rows' subsamples"),
        (nested_scans, "'x' is in a `scan` within a `scan`"),
        (branching, "JAX cannot trace the NumPyro model 'branching'"),
        (location, "'location' failed with TypeError"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ModelError, match=message):
        coarea.from_numpyro(model)

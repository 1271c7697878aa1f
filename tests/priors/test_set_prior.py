"""After `set_prior`, a quantity has the stated law."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import coarea
from coarea.target.density import Density
from tests.support import assert_mean, ellipse, flat, independent, normal, posterior


def square(p):
    return (p["x"] ** 2).sum(axis=-1)


def total(p):
    return p["x"].sum(axis=-1)


def radius(p):
    return jnp.sqrt(square(p))


def assert_density(model, exact, points, tolerance):
    """In the coordinates, up to a constant."""
    density = Density.of(model).log_unconstrained
    assert np.ptp([density(x) - exact(x) for x in points]) < tolerance


class Maxwell(dist.Distribution):
    """As users write their own: with a density, and no way to draw."""

    support = dist.constraints.positive

    def log_prob(self, value):
        return 2 * jnp.log(value) - value**2 / 2


@pytest.mark.slow
def test_a_many_to_one_map_is_divided_by_its_push_forward():
    model = normal(x=5).set_prior(square, dist.Gamma(2.0, 2.0))
    assert_mean(square(posterior(model)), 1.0, 1.4, 1.6, 1.667, 0.75)
    assert 0 < model.laws[0].error < 0.01
    assert "prior set: square (estimated, error 0." in repr(model)


@pytest.mark.slow
def test_melding():
    model = normal(x=5).set_prior(square, dist.Gamma(2.0, 2.0), pooling=0.5)
    points = np.outer([0.2, 0.5, 1.0, 1.4], np.ones(5))
    # The quantity is Gamma(2.25, 1.25), whose mean is 1.8.
    assert_density(model, lambda x: -0.25 * np.log(x @ x) - 1.25 * x @ x, points, 0.01)


@pytest.mark.slow
def test_a_likelihood_updates_the_law():
    def sum_of_normals():
        x = numpyro.sample("x", dist.Normal().expand((2,)))
        offset = numpyro.sample("offset", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample(
            "readings", dist.Normal(jnp.array([x.sum(), offset])), obs=np.array([2.0, 0])
        )

    model = coarea.from_numpyro(sum_of_normals).set_prior(total, dist.Normal(4.0, 1.0))
    p = posterior(model)
    assert_mean(total(p), 3.0, 2.4)
    assert_mean((total(p) - 3) ** 2, 0.5, 0.4)
    assert_mean(np.diff(p["x"])[..., 0] ** 2, 2.0)
    assert set(p) == {"x", "offset"}


@pytest.mark.slow
def test_a_law_with_bounds_is_no_wall():
    model = normal(x=2).set_prior(total, dist.Uniform(4.0, 5.0))
    assert_mean(total(posterior(model)), 4.5, 4.32)


@pytest.mark.slow
def test_a_law_across_a_critical_value():
    """The old density of xy is infinite at 0, and its two sides are linked by a run."""
    model = normal(x=2).set_prior(lambda p: p["x"].prod(), dist.Normal(-1.0, 1.0))
    product = posterior(model, 2500)["x"].prod(axis=-1)
    assert_mean(product, -1.0, -0.5)
    assert_mean(product < 0, stats.norm.cdf(1), 0.5)


@pytest.mark.slow
def test_the_estimate_follows_a_posterior_far_into_the_tail(tmp_path):
    """The first estimate ends at 6, and with it alone the mean would be 8.15."""
    model = coarea.from_log_density(
        lambda p: -0.5 * square(p),
        {"x": 2},
        derived={"total": total},
        log_likelihood=lambda p: -0.5 * (total(p) - 18) ** 2,
    ).set_prior(total, dist.Normal())
    p = posterior(model, checkpoint=tmp_path, var_names="total")
    assert list(p) == ["total"]
    assert_mean(p["total"], 9.0, 8.15)
    assert (tmp_path / "extended" / "state.npz").exists()
    assert total(coarea.optimize(model, seed=1).values) == pytest.approx(9.0, abs=0.01)


@pytest.mark.parametrize("reduction", [lambda x: x, lambda x: 2 * x.sum()], ids=["each", "summed"])
def test_data_in_a_factor_are_not_erased(reduction):
    def model():
        x = numpyro.sample("x", dist.Normal().expand((2,)))
        numpyro.factor("fit", reduction(-((np.arange(5.0) - x.sum()) ** 2)))

    with pytest.raises(coarea.ModelError, match="'fit' counts as prior, but seems to hold data"):
        coarea.from_numpyro(model).set_prior(total, dist.Normal())


@pytest.mark.slow
@pytest.mark.parametrize(("size", "law"), [(2, dist.Weibull(2**0.5, 2.0)), (3, Maxwell())])
def test_the_radius_of_a_flat_space_gives_the_gaussian(size, law):
    points = np.random.default_rng(1).normal(size=(6, size))
    assert_density(flat(x=size).set_prior(radius, law), lambda x: -x @ x / 2, points, 0.01)


@pytest.mark.slow
def test_two_dimensions():
    def pair(p):
        return jnp.array([p["x"][:2].sum(), p["x"][1:].sum()])

    new = np.array([2.0, -1.0]), np.array([[1.0, 0.3], [0.3, 0.5]])
    model = normal(x=3).set_prior(pair, dist.MultivariateNormal(*new))

    def exact(x):
        z, law = np.array(pair({"x": x})), stats.multivariate_normal
        return law(*new).logpdf(z) - law(cov=[[2, 1], [1, 2]]).logpdf(z) - x @ x / 2

    assert_density(model, exact, np.random.default_rng(1).normal([2, 0, -1], 0.6, (6, 3)), 0.03)


def test_a_bijection_is_exact_far_into_the_tails():
    def hierarchy():
        sigma = numpyro.sample("sigma", dist.HalfNormal())
        numpyro.sample("b", dist.Normal(0, sigma))

    model = coarea.from_numpyro(hierarchy).set_prior(
        lambda p: jnp.log(p["sigma"]), dist.Normal(1, 2)
    )
    assert model.laws[0].method == "exact Jacobian"

    def exact(x):
        return stats.norm(1, 2).logpdf(x[0]) + stats.norm(0, np.exp(x[0])).logpdf(x[1])

    assert_density(model, exact, np.array([[-1, 0.1], [0.5, 2], [40, 1.0]]), 1e-9)


def test_a_second_law_replaces_the_first():
    model = normal(x=()).set_prior("x", dist.Uniform(-9, 9)).set_prior("x", dist.Normal(1, 0.5))
    assert all(law.log_weight is None for law in model.laws)
    assert_density(model, lambda x: -2 * (x[0] - 1) ** 2, np.array([[0.0], [1], [3]]), 1e-9)


@pytest.mark.slow
def test_a_bijection_of_many_elements_leaves_the_rest_of_one_term():
    model = normal(x=40, y=()).set_prior(lambda p: jnp.sinh(p["x"]), dist.Laplace())

    def exact(x):
        return np.sum(np.log(np.cosh(x[:40])) - abs(np.sinh(x[:40]))) - x[40] ** 2 / 2

    assert_density(model, exact, np.random.default_rng(1).normal(size=(3, 41)), 1e-9)


@pytest.mark.slow
# The density jumps where a branch appears, which makes the steps short.
@pytest.mark.filterwarnings("ignore:.* cut short by `max_treedepth`")
def test_inverse_branches_are_summed():
    def cubic(p):
        return p["x"] ** 3 - 3 * p["x"]

    def exact(x):
        roots = np.roots([1, 0, -3, -cubic({"x": x[0]})])
        slopes = 3 * roots[np.isreal(roots)].real ** 2 - 3
        return -(cubic({"x": x[0]}) ** 2) / 8 - np.log(np.sum(1 / abs(slopes)))

    model = flat(x=()).set_prior(cubic, dist.Normal(0, 2))
    assert_density(model, exact, np.linspace(-2.3, 2.4, 9)[:, None], 1e-8)
    assert_mean(abs(cubic(posterior(model, 500, warmup=300))) < 2, 0.6826895, 0.8658521, 0.9533718)


@pytest.mark.slow
def test_an_auxiliary_weights_the_level_sets():
    model = flat(x=(), y=()).set_prior(ellipse, dist.Normal(1, 0.02), auxiliary="x")
    assert_mean(posterior(model, 2000)["x"] ** 2, 3.0, 4.5, 3.476, 6.0)


@pytest.mark.slow
def test_a_triangular_padding_needs_no_estimate():
    model = coarea.from_log_density(lambda p: -0.5 * p["x"] @ p["x"], {"x": 3, "y": 3})
    model = model.set_prior(lambda p: jnp.sinh(p["y"]) - p["x"] ** 2, dist.Normal(), auxiliary="x")

    def exact(x):
        return np.sum(
            np.log(np.cosh(x[3:])) - (np.sinh(x[3:]) - x[:3] ** 2) ** 2 / 2 - x[:3] ** 2 / 2
        )

    assert model.laws[0].method == "exact padded Jacobian"
    assert_density(model, exact, np.random.default_rng(1).normal(size=(3, 6)), 1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"distribution": dist.Normal(1, 1)}, "mass where 'square' cannot go, such as -"),
        ({"distribution": dist.Poisson(1.0)}, "continuous NumPyro distribution"),
        ({"distribution": stats.gamma(2)}, "continuous NumPyro distribution"),
        ({"distribution": dist.Gamma(np.ones(2))}, "does not broadcast"),
        ({"quantity": lambda p: jnp.diff(p["x"]), "distribution": dist.Normal()}, "one or two"),
        ({"pooling": 1.5}, "between 0 and 1"),
        ({"auxiliary": lambda p: p["x"][0]}, "Give it 4 spare ones"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(coarea.ModelError, match=message):
        normal(x=5).set_prior(**{"quantity": square, "distribution": dist.Gamma(2.0)} | arguments)


def test_the_old_bounds_and_flat_level_sets_are_refused():
    with pytest.raises(coarea.ModelError, match="cannot go"):
        independent(x=dist.Uniform(0, 3)).set_prior("x", dist.LogNormal())
    with pytest.raises(coarea.ImproperError, match="infinite mass at each value of 'total'"):
        flat(x=2).set_prior(total, dist.Normal())

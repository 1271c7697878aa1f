"""The limits of a soft ellipse under each adjustment, by quadrature and through other samplers."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coarea
from tests.support import assert_mean, ellipse, normal, posterior, reduced


def second_moment(log_density, scale):
    """E[x²] by quadrature in elliptic polar coordinates, whose area element is constant."""
    level = 1 + scale * np.linspace(-8, 8, 161)[:, None]
    angle = (np.arange(4000) + 0.5) * 2 * np.pi / 4000
    x, y = 3 * np.sqrt(level) * np.cos(angle), np.sqrt(level) * np.sin(angle)
    weights = np.exp(jax.jit(jax.vmap(log_density))({"x": x.ravel(), "y": y.ravel()}))
    return np.average(x.ravel() ** 2, weights=weights)


@pytest.mark.parametrize(
    ("term", "limit"),
    [
        (lambda p: 0.0, 4.5),
        (coarea.log_gram(ellipse), 3.476396),
        (coarea.log_jacobian(ellipse, auxiliary=lambda p: p["x"]), 3.0),
        (coarea.log_jacobian(ellipse, auxiliary="y"), 6.0),
        (lambda p: -coarea.log_gram(ellipse)(p), 5.665412),
        (lambda p: 2 * coarea.log_gram(ellipse)(p), 2.7),
    ],
)
def test_the_limits_on_the_ellipse(term, limit):
    moment = second_moment(lambda p: -0.5 * ((ellipse(p) - 1) / 1e-3) ** 2 + term(p), 1e-3)
    assert moment == pytest.approx(limit, abs=1e-5)


@pytest.mark.parametrize(
    ("measure", "at_a_tenth", "limit", "ratio"),
    [("conditional", 1.358457, 1.360014, 4.243237), ("surface", 1.129736, 1.132773, 4.037556)],
)
def test_the_soft_density_converges_at_second_order(measure, at_a_tenth, limit, ratio):
    def moment(scale):
        model = normal(x=(), y=()).constrain(ellipse, 1.0, scale=scale, measure=measure)
        target = reduced(model, "penalty").target
        return second_moment(lambda p: target.log_density(jnp.stack([p["x"], p["y"]])), scale)

    rigid = moment(1e-5)
    assert (moment(0.1), rigid) == pytest.approx((at_a_tenth, limit), abs=1e-6)
    assert (moment(0.05) - rigid) / (moment(0.025) - rigid) == pytest.approx(ratio, abs=1e-3)


def bend(p):
    return {"a": jnp.exp(p[0]) * p[1]["v"], "b": p[0] ** 3 + p[0]}


@jax.jit
def bend_terms(x):
    return [jax.value_and_grad(f(bend))(x) for f in (coarea.log_jacobian, coarea.log_gram)]


@given(st.floats(-2, 2), st.floats(-2, 2))
def test_pytrees_under_jit_and_grad(first, second):
    for value, (slope, rest) in bend_terms((first, {"v": jnp.array([second, 1.0])})):
        assert value == pytest.approx(2 * first + np.log(3 * first**2 + 1), abs=1e-10)
        assert slope == pytest.approx(2 + 6 * first / (3 * first**2 + 1), abs=1e-9)
        np.testing.assert_allclose(rest["v"], 0, atol=1e-9)


def test_integers_singular_points_and_second_derivatives():
    assert coarea.log_jacobian(lambda x: x**2)(3) == pytest.approx(np.log(6))
    assert coarea.log_jacobian(lambda x: x**2)(jnp.array([0.0, 1.0])) == -np.inf
    hessian = jax.hessian(coarea.log_jacobian(lambda x: x**2))(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(hessian, np.diag([-1, -0.25]), atol=1e-12)


# The term is -inf at the origin, which plain NUTS may meet as a divergence.
@pytest.mark.filterwarnings("ignore:.*diverged:coarea.SamplingWarning")
def test_in_a_numpyro_factor():
    def model():
        p = {name: numpyro.sample(name, dist.Normal()) for name in "xy"}
        numpyro.sample("product", dist.Normal(0, 2), obs=p["x"] * p["y"])
        numpyro.factor("gram", coarea.log_gram(lambda p: p["x"] * p["y"])(p))

    p = posterior(coarea.from_numpyro(model))
    assert_mean(p["x"] ** 2 + p["y"] ** 2, 2.523233, 1.718502)


@pytest.mark.slow
def test_in_blackjax():
    def log_density(x):
        return -0.5 * jnp.log(x) ** 2 + coarea.log_jacobian(jnp.log)(x)

    kernel = blackjax.nuts(lambda u: log_density(jnp.exp(u)) + u, 0.7, jnp.ones(1))

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, state.position

    _, draws = jax.lax.scan(step, kernel.init(0.0), jax.random.split(jax.random.key(0), 5000))
    assert_mean(draws[None], 0.0, 1.0)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (
            coarea.log_jacobian(ellipse),
            "'ellipse' maps 2 numbers to 1.*no term.*log_gram.*auxiliary",
        ),
        (coarea.log_jacobian(ellipse, ["x", "y"]), "with `auxiliary` maps 2 numbers to 3"),
        (coarea.log_jacobian(ellipse, "z"), "'z', which is not an index or key"),
        (lambda p: coarea.log_jacobian(jnp.sum, [5])(jnp.ones(2)), "5, which is not an index"),
        (coarea.log_gram(lambda p: p["x"] * jnp.ones(3)), "maps 2 numbers to 3"),
    ],
)
def test_a_map_of_the_wrong_shape(term, message):
    with pytest.raises(coarea.ModelError, match=message):
        term({"x": 1.0, "y": 2.0})

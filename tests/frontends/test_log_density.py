import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

import coarea
from tests.support import assert_mean, posterior


def test_supports_derived_quantities_and_the_likelihood():
    model = coarea.from_log_density(
        lambda p: -p["rate"],
        {"rate": ()},
        supports={"rate": constraints.positive},
        derived={"log": lambda p: jnp.log(p["rate"]), "twice": lambda p: 2 * p["log"]},
        log_likelihood=lambda p: 2 * p["twice"] - p["rate"],
    )
    p = posterior(model)
    assert_mean(p["rate"], 2.5, 2.0)
    np.testing.assert_allclose(p["twice"], 2 * np.log(p["rate"]))
    assert_mean(posterior(model.prior())["rate"], 1.0, 2.5)


def test_models_are_immutable():
    model = coarea.from_log_density(lambda p: 0.0, {"x": 2})
    assert "x (soft at scale 1, conditional)" in repr(model.constrain("x", scale=1.0))
    assert "constraints: none" in repr(model)
    with pytest.raises(AttributeError):
        model.constraints = ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {}}, "`shapes` must be a dict"),
        ({"shapes": {"x": (1.5,)}}, "positive integers, not 'x'"),
        ({"supports": {"y": constraints.positive}}, "'y'.*Known names: x"),
        ({"supports": {"x": "positive"}}, "support of 'x' must be a NumPyro constraint"),
        ({"supports": {"x": constraints.nonnegative_integer}}, "'x' is discrete"),
        ({"supports": {"x": constraints.corr_cholesky}}, "'x' has too few dimensions"),
        ({"supports": [constraints.positive]}, "`supports` must be a dict"),
        ({"derived": {"x": jnp.sum}}, "'x' is both"),
        ({"derived": {"z": lambda p: np.exp(p["x"])}}, "cannot trace the derived quantity 'z'"),
        ({"log_prior": lambda p: p["x"]}, r"log_prior returns shape \(2,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(coarea.ModelError, match=message):
        coarea.from_log_density(**{"log_prior": lambda p: 0.0, "shapes": {"x": 2}} | options)

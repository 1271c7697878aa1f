"""Modes and components get their weights, or a warning, whatever their number and shape."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import coarea
from coarea.planning import stages
from tests.support import assert_mean, independent, normal, posterior


def mixture(means, sds, weights=(0.25, 0.75)):
    parts = dist.Normal(np.array(means, float), np.array(sds, float))
    return independent(x=dist.MixtureSameFamily(dist.Categorical(np.array(weights)), parts))


@pytest.mark.parametrize(
    ("means", "sds"),
    [((0, 7), (0.4, 0.6)), ((-1, 30), (1, 1)), ((0, 5), (1, 1)), ((0, 9), (1, 0.03))],
)
def test_two_modes_of_a_density(means, sds):
    cut = (means[0] * sds[1] + means[1] * sds[0]) / sum(sds)
    exact = np.array([0.25, 0.75]) @ stats.norm.sf(cut, means, sds)
    for seed in range(3):
        assert_mean(posterior(mixture(means, sds), 2000, seed)["x"] > cut, exact, 0.5, 1.0)


def test_the_trace_records_the_modes_and_the_crossings():
    trace = coarea.sample(mixture((0, 7), (0.4, 0.6)), seed=1)
    labels, is_far = trace.sample_stats["component"].values, trace.posterior["x"].values > 3
    assert (trace.attrs["components"], trace.attrs["moved_chains"]) == (2, "")
    assert (labels == is_far).all() or (labels != is_far).all()
    assert trace.attrs["crossings"] == np.count_nonzero(np.diff(is_far))


def test_a_plan_gives_the_draws_of_its_model_and_names_its_modes():
    model = mixture((0, 7), (0.4, 0.6))
    plan = coarea.prepare(model, seed=3)
    assert "components or modes: 2" in str(plan)
    for _ in range(2):
        np.testing.assert_array_equal(*(posterior(x, 1000, 3)["x"] for x in (plan, model)))
    with pytest.raises(coarea.ModelError, match="to `prepare`"):
        coarea.sample(plan, init={"x": 1.0})


def test_without_a_search_chains_stay_where_they_start():
    trace = coarea.sample(mixture((0, 7), (0.4, 0.6)), seed=1, init={"x": 0.0}, search=False)
    assert (trace.posterior["x"] < 3).all()
    assert trace.attrs["search_gradients"] == 0


def test_a_chain_is_moved_only_from_a_mode_that_surely_has_no_mass():
    model = mixture((0, 7), (0.4, 0.6), (1e-20, 1.0))
    trace = coarea.sample(model, seed=1, init=[{"x": 7.0}, {"x": 0.0}], chains=2)
    assert trace.attrs["moved_chains"] == "1"
    assert (trace.posterior["x"] > 3).all()


@pytest.mark.parametrize("value", [3.5, 5.5, 9.0])
def test_a_constraint_that_may_be_an_outlier(value):
    model = normal(x=()).constrain("x", value, scale=0.02, noise=dist.StudentT(3.0))
    x = np.linspace(-7, 12, 400_001)
    weights = stats.norm.pdf(x) * stats.t.pdf((x - value) / 0.02, 3)
    for seed in range(2):
        assert_mean(
            posterior(model, 3000, seed)["x"], np.average(x, weights=weights), 0.0, value + 1
        )


@pytest.mark.slow
def test_the_least_and_the_greatest_of_unlike_values():
    means = np.linspace(-0.6, 0.6, 6)
    model = independent(x=dist.Normal(means))
    model = model.constrain(lambda p: jnp.stack([p["x"].min(), p["x"].max()]), [-1.0, 1.5])
    inside = stats.norm.cdf(1.5, means) - stats.norm.cdf(-1, means)
    odds = np.outer(*(stats.norm.pdf(end, means) / inside for end in (-1, 1.5))) * (1 - np.eye(6))
    x = posterior(model, 3000)["x"]
    assert_mean(x.argmax(axis=2) == 5, odds[:, 5].sum() / odds.sum(), 1 / 6)


def lopsided(count):
    """Each equation has two roots that are no mirror images."""
    return normal(x=count).constrain(lambda p: (p["x"] - 1) * (p["x"] + 0.4), name="roots")


@pytest.mark.slow
def test_loosening_weights_components_that_are_too_many_to_list():
    trace = coarea.sample(lopsided(7), seed=1)
    assert "loosening" in trace.attrs["moves"]
    assert_mean((trace.posterior["x"].values > 0).mean(axis=2), 1 / (1 + np.exp(0.42)), 0.5)


@pytest.mark.slow
def test_loosening_keeps_the_fixman_term_and_unequal_weights(monkeypatch):
    monkeypatch.setattr(stages, "can_chart", lambda *_: False)
    model = independent(x=dist.Normal(0.5), y=dist.Normal()).constrain(
        lambda p: p["x"] * p["y"], 1.0
    )
    trace = coarea.sample(model, draws=6000, seed=1)
    assert trace.attrs["moves"] == "loosening"
    assert_mean(trace.posterior["x"] > 0, 0.7502863, 0.5)
    assert_mean(trace.posterior["x"], 0.6725706, 1.227059)


@pytest.mark.slow
def test_countless_components_get_draws_and_a_warning_within_the_budget():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trace = coarea.sample(lopsided(600), seed=1)
    assert "weights of the components or modes are unknown" in str(caught[0].message)
    assert "'roots'" in str(caught[0].message)
    assert trace.sample_stats["constraint_residual"].max() < 1e-7


@pytest.mark.slow
def test_many_light_roots_are_not_dropped_one_combination_at_a_time():
    """Each equation's second root has a twentieth of its mass."""
    model = normal(x=60).constrain(lambda p: (p["x"] - 2.45) * p["x"])
    plan = coarea.prepare(model, seed=1)
    assert len(plan.components) > 1
    assert plan.warnings or "loosening" in plan.moves.names


@pytest.mark.slow
def test_the_search_takes_no_more_than_the_run():
    model = normal(x=300).constrain(lambda p: p["x"] @ jnp.tanh(p["x"]), 180.0)
    trace = coarea.sample(model, seed=1)
    assert 0 < trace.attrs["search_gradients"] < 0.3 * trace.sample_stats["n_steps"].sum()


def test_a_tree_depth_that_binds_is_reported():
    with pytest.warns(coarea.SamplingWarning) as caught:
        trace = coarea.sample(normal(x=300), seed=1, max_treedepth=2, search=False)
    assert trace.sample_stats["tree_depth"].max() == 2
    assert "cut short by `max_treedepth`" in str(caught[0].message)


@pytest.mark.filterwarnings("ignore::coarea.SamplingWarning")
def test_trajectories_may_be_longer_than_usual():
    options = {"draws": 20, "warmup": 0, "chains": 1, "search": False, "allow_improper": True}
    model = coarea.from_log_density(lambda p: 0.0, {"x": ()})
    assert (
        coarea.sample(model, seed=1, max_treedepth=12, **options).sample_stats["n_steps"] == 4095
    ).all()


@pytest.mark.slow
def test_reweighting_does_not_lose_a_component_that_the_trace_missed():
    def branches(mean):
        model = independent(x=dist.Normal(mean), y=dist.Normal(mean))
        return model.constrain(lambda p: p["x"] * p["y"], 8.0)

    source, target = branches(1.5), branches(0.05)
    moved = coarea.reweight(coarea.sample(source, seed=1), source, target)
    x = np.exp(np.linspace(-2, 4, 2001))
    masses = [stats.norm.pdf([s * x, s * 8 / x], 0.05).prod(0).sum() for s in (1, -1)]
    assert_mean(moved.posterior["x"] > 0, masses[0] / sum(masses), 1.0)


@pytest.mark.slow
def test_a_free_energy_weights_wells_that_its_quantity_does_not_show():
    def log_density(p):
        return (
            0.8 * p["x"] * p["y"]
            - 14 * (p["y"] ** 2 - 1) ** 2
            - (p["x"] ** 2 + p["z"] @ p["z"]) / 2
        )

    model = coarea.from_log_density(log_density, {"x": (), "y": (), "z": 15})
    grid, y = np.linspace(-2, 2, 5), np.linspace(-2, 2, 2001)[:, None]
    weights = np.exp(0.8 * grid * y - 14 * (y**2 - 1) ** 2)
    exact = grid - 0.8 * (y * weights).sum(0) / weights.sum(0)
    result = coarea.free_energy(model, "x", grid, seed=1)
    assert (abs(result["mean_force"] - exact) < 4 * result["mean_force_se"]).all()
    assert result["mean_force_se"].max() < 0.05


@pytest.mark.slow
def test_a_constraint_that_is_an_outlier_does_not_pass_for_rigid():
    model = normal(x=()).constrain("x", 9.0, scale=0.02, noise=dist.StudentT(3.0))
    assert "passes for rigid" not in coarea.compare(model, seed=1, draws=1000).verdict
    assert coarea.optimize(model, seed=1).values["x"] < 1


@pytest.mark.slow
def test_all_labellings_of_a_mixture_get_equal_weight():
    data = np.random.default_rng(0).normal(np.repeat([-5.0, 0.0, 6.0], [30, 20, 25]))

    def log_density(p):
        each = dist.Normal(p["means"], jnp.exp(p["logs"])).log_prob(data[:, None])
        prior = -0.5 * (jnp.sum((p["means"] / 8) ** 2) + p["logs"] @ p["logs"])
        return prior + jax.nn.logsumexp(each, axis=1).sum()

    model = coarea.from_log_density(log_density, {"means": 3, "logs": 3})
    for seed in range(2):
        orders = np.argsort(posterior(model, 2000, seed)["means"]) @ [9, 3, 1]
        assert len(np.unique(orders)) == 6
        assert_mean(orders == 5, 1 / 6, 1 / 4)


@pytest.mark.slow
def test_the_one_frequency_among_many_false_ones():
    rng = np.random.default_rng(1)
    times = rng.uniform(0, 100, 40)
    data = rng.normal(np.sin(2 * np.pi * 0.29 * times), 0.6)

    def log_density(p):
        phases = 2 * np.pi * p["f"] * times
        fit = p["a"][0] * jnp.sin(phases) + p["a"][1] * jnp.cos(phases)
        return -0.5 * (p["a"] @ p["a"] + jnp.sum(((data - fit) / 0.6) ** 2))

    supports = {"f": dist.constraints.unit_interval}
    model = coarea.from_log_density(log_density, {"f": (), "a": 2}, supports=supports)
    for seed in range(6):
        assert (abs(posterior(model, 1000, seed)["f"] - 0.29) < 0.01).all()

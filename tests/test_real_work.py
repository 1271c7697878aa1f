"""The examples on real data find what an independent calculation finds."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import optimize

from examples import adsorption, employment, fluxes, monotone, penguins, sids
from tests.support import assert_mean


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(example):
        monkeypatch.chdir(tmp_path)
        posterior = example.main().posterior
        name = example.__name__.rpartition(".")[2]
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return posterior

    return run


@pytest.mark.slow
def test_the_penguins_loadings_are_the_leading_eigenvectors(run):
    posterior = run(penguins)
    loadings = np.concatenate(posterior["loadings"].values)
    assert np.allclose(loadings.mT @ loadings, np.eye(2), atol=1e-8)

    values, vectors = np.linalg.eigh(np.corrcoef(penguins.SCORES.T))
    cosines = np.sum(loadings * vectors[:, :-3:-1], axis=1)
    assert (np.abs(cosines).mean(axis=0) > 0.99).all()
    shares = posterior["share"].mean(("chain", "draw"))
    assert np.allclose(shares, values[:-3:-1] / 4, atol=0.01)
    # By symmetry, each sign of a component has half of the mass.
    assert np.allclose((cosines > 0).mean(axis=0), 0.5, atol=0.05)


@pytest.mark.slow
def test_the_sids_effects_sum_to_zero_and_smooth_the_rates(run):
    posterior, data = run(sids), sids.DATA
    assert np.allclose(posterior["effect"].sum("county"), 0, atol=1e-8)

    # The score of the level has mean zero, whatever the effects are.
    expected = posterior["rate"].values @ data["births"].values / 1000
    score = data["deaths"].sum() - expected - posterior["level"].values / 4
    assert abs(score.mean()) < 4 * array_stats.mcse(score)
    rates = posterior["rate"].mean(("chain", "draw")).to_series()
    observed = 1000 * data["deaths"] / data["births"]
    assert observed.min() == 0 < rates.min() < rates.max() < observed.max()
    assert observed.idxmax() in rates.nlargest(3)
    assert rates.std() < 0.7 * observed.std()


@pytest.mark.slow
def test_the_adsorption_fit_has_the_certified_values(run):
    """NIST's estimates and standard errors. An unknown scale makes the posterior Student's t."""
    posterior = run(adsorption)
    for name, value, error in ("capacity", 238.942, 2.707), ("affinity", 5.50156e-4, 7.267e-6):
        draws = posterior[name].values
        assert draws.mean() == pytest.approx(value, abs=0.2 * error)
        assert draws.std() == pytest.approx(error * np.sqrt(12 / 10), rel=0.1)


@pytest.mark.slow
def test_the_employment_forecasts_add_up_and_agree_with_least_squares(run):
    """The forecasts are narrow, so their mean is close to their constrained mode."""
    jobs = np.concatenate(run(employment)["jobs"].values)
    assert (employment.DATA.to_numpy() @ employment.BALANCE.T == 0).all()
    assert np.allclose(jobs @ employment.BALANCE.T, 0, atol=1e-4)

    median, error = employment.PAST.apply(employment.forecast).to_numpy()
    assert np.abs(employment.BALANCE @ median).max() > 100
    mode = optimize.minimize(
        lambda z: z @ z,
        np.zeros(len(median)),
        constraints={
            "type": "eq",
            "fun": lambda z: employment.BALANCE @ (median * np.exp(error * z)),
        },
    )
    assert np.allclose(np.log(jobs / median).mean(axis=0) / error, mode.x, atol=0.1)


@pytest.mark.slow
def test_the_fluxes_agree_with_weighted_draws_from_a_box(run):
    flux = run(fluxes)["flux"].values
    matrix, free = fluxes.STOICHIOMETRY.toarray(), [0, 5, 7, 9]
    rest = np.setdiff1d(np.arange(matrix.shape[1]), free)
    rng, draws = np.random.default_rng(0), np.zeros((1_000_000, matrix.shape[1]))
    draws[:, [0, 5]] = rng.normal([9, 4], [0.3, 0.5], (len(draws), 2))
    draws[:, [7, 9]] = rng.uniform(0, [8, 4], (len(draws), 2))
    draws[:, rest] = -np.linalg.solve(matrix[:, rest], matrix[:, free] @ draws[:, free].T).T
    draws = draws[((draws + 1e-9 >= fluxes.LOWER) & (draws <= fluxes.UPPER)).all(axis=1)]
    for index in range(matrix.shape[1] - 1):
        assert_mean(flux[..., index], draws[:, index].mean())


@pytest.mark.slow
def test_the_monotone_curve_rises_and_follows_the_data(run):
    curve = run(monotone)["curve"].values
    line = np.polyval(np.polyfit(monotone.LENGTH, monotone.MASS, 2), monotone.GRID)
    assert (np.diff(curve) >= 0).all()
    assert np.abs(curve.mean(axis=(0, 1)) - line)[10:-10].max() < 0.2

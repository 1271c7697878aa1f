"""The comparison with Stan finds a wrong translation, and holds nothing against a right one."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import coarea
from coarea.frontends.stan import reference
from coarea.frontends.stan.library import scalars
from coarea.target.density import Density

DERIVED = """
parameters { real x; } transformed parameters { matrix[1, 2] t = [[x, cos(x)]]; }
model { x ~ normal(9, 1); }"""
DRAWS = {"x": np.linspace(8, 10, 20).reshape(2, 10)}


def generated(model, **values):
    draws = {name: np.array(x, float)[None, None] for name, x in values.items()}
    drawn = model.program.generate(draws, np.random.SeedSequence(1))
    return {name: x[0, 0] for name, x in drawn.items()}


@pytest.mark.parametrize("wrong", [scalars.xp.sin, lambda x: x * np.nan])
def test_a_wrong_derived_quantity_is_refused(wrong, load, monkeypatch):
    monkeypatch.setitem(scalars._ON_REALS, "cos", wrong)
    with pytest.raises(coarea.ModelError, match=r"does not match Stan's.* Its t\[1, 2\] is"):
        load(DERIVED)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        (DERIVED, 1.0, r"Its t[1, 2] is"),
        (
            DERIVED.replace("x ~", "target += cos(x); x ~").replace(", cos(x)", ", x"),
            1.0,
            "changes",
        ),
        (DERIVED.replace("x ~", "target += cos(x); x ~"), np.nan, "undefined where Stan's is not"),
    ],
    ids=["derived", "density", "support"],
)
def test_a_fault_where_the_posterior_lies_is_found_at_the_draws(
    code, error, message, load, monkeypatch
):
    xp = scalars.xp
    monkeypatch.setitem(scalars._ON_REALS, "cos", lambda x: xp.cos(x) + xp.where(x > 9, error, 0))
    (warning,) = load(code).program.verify(DRAWS)
    assert message in warning


def test_sample_reports_the_check_of_its_draws_and_survives_its_failure(load, monkeypatch):
    xp = scalars.xp
    monkeypatch.setitem(scalars._ON_REALS, "cos", lambda x: xp.cos(x) + xp.where(x > 7, 1.0, 0))
    model = load(DERIVED)
    with pytest.warns(coarea.SamplingWarning, match=r"at the draws.* Its t\[1, 2\] is"):
        trace = coarea.sample(model, seed=1)
    broken = coarea.Model(replace(model.program, verify=lambda draws: 1 / 0))
    with pytest.warns(coarea.SamplingWarning, match="could not be checked.*ZeroDivisionError"):
        again = coarea.sample(broken, seed=1)
    np.testing.assert_array_equal(again.posterior["x"], trace.posterior["x"])


@pytest.mark.slow
def test_right_draws_pass_even_on_a_jump(load):
    program = load("""
    parameters { real<lower=0> x; real<lower=x> y; unit_vector[2] u; corr_matrix[2] R; }
    transformed parameters { real side = step(3 * x - y); real zero = 1e9 * (y - 3 * x); }
    model { y ~ normal(x + u[1], 2 + R[1, 2]); }""").program
    x = np.random.default_rng(1).exponential(size=(2, 6))
    u, r = (
        np.broadcast_to([0.6, 0.8], (2, 6, 2)),
        np.broadcast_to(0.5 + np.eye(2) / 2, (2, 6, 2, 2)),
    )
    assert program.verify({"x": x, "y": 3 * x, "u": u, "R": r}) == []


def test_each_length_scale_counts(load):
    x = np.array([[0.0, 1.0], [0.5, -1.0], [2.0, 0.0]])
    model = load(
        """
    data { array[3] vector[2] x; }
    transformed data {
      real z = normal_rng(0, 1); matrix[3, 3] A = gp_matern32_cov(x, 2, {1., 3.});
    }
    parameters { array[2] real<lower=0> l; }
    transformed parameters { matrix[3, 3] B = gp_exp_quad_cov(x, 2, l), a = A; }
    model { [1, 0, 2] ~ multi_normal([0, 0, 0], add_diag(B, 1)); }
    generated quantities { matrix[2, 3] C = gp_exponential_cov(x[:2], x, 2, l); }""",
        {"x": x},
    )
    r = np.linalg.norm((x[:, None] - x) / [1, 3], axis=2)
    values = model.program.values({"l": np.log([1.0, 3.0])})
    assert np.allclose(values["a"], 4 * (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r))
    assert np.allclose(values["B"], 4 * np.exp(-(r**2) / 2))
    assert np.allclose(generated(model, l=[1, 3])["C"], 4 * np.exp(-r[:2]))


def test_rearrangements_and_factorials_have_their_defined_values(load):
    values = load("""
    parameters { real x; }
    transformed parameters {
      matrix[3, 2] columns = to_matrix({[1, 2, 3]', [4, 5, x]'});
      matrix[2, 3] by_row = to_matrix(columns, 2, 3, 0);
      vector[2] products = [rising_factorial(-x, 3), falling_factorial(x - 5.5, 3)]';
    }""").program.values({"x": np.array(6.0)})
    assert values["columns"].tolist() == [[1, 4], [2, 5], [3, 6]]
    assert values["by_row"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert values["products"].tolist() == [-120, 0.375]


def test_eigenvectors_have_stans_signs(load):
    program = load("""
    transformed data { matrix[3, 3] D = eigenvectors_sym(rep_matrix(1, 3, 3)); }
    parameters { matrix[6, 6] m; }
    transformed parameters {
      matrix[6, 6] V = eigenvectors_sym(m + m'); vector[3] d = D * m[:3, 1];
    }    """).program
    for m in np.random.default_rng(1).normal(size=(5, 1, 12, 6, 6)):
        assert program.verify({"m": m}) == []


def test_any_basis_of_a_repeated_eigenvalue_is_right(load):
    load("""
    parameters { real<lower=0> a; }
    transformed parameters { matrix[5, 5] V = eigenvectors_sym(add_diag(rep_matrix(a, 5, 5), 1)); }
    """)


@pytest.mark.slow
def test_rounding_in_an_ill_conditioned_factor_is_no_mismatch(load):
    load("""
    transformed data { array[60] real x = linspaced_array(60, 0, 2); }
    parameters { real<lower=0> l; vector[60] z; }
    transformed parameters {
      vector[60] f = cholesky_decompose(add_diag(gp_exp_quad_cov(x, 1, l), 1e-12)) * z;
    }
    model { rep_array(4, 60) ~ poisson_log(f); }""")


def test_a_tail_that_stan_rounds_to_nothing_keeps_its_value(load):
    model = load("parameters { real m; } model { target += logistic_lccdf(60 | m, 1); }")
    assert Density.of(model).log_unconstrained(np.ones(1)) == pytest.approx(
        stats.logistic.logsf(59)
    )


def test_what_stanli_cannot_run_is_rewritten(load):
    model = load("""
    functions { real nested(vector v, int n) { return n ? v[n] + nested(v, n - 1) : 0; } }
    parameters { simplex[3] p; }
    model { target += nested(exp(p), 3) + prod(p * p'); }
    generated quantities { array[3] int counts = multinomial_rng(p, 10); }""")
    draws = {"p": np.broadcast_to([0.2, 0.5, 0.3], (1, 4000, 3))}
    counts = model.program.generate(draws, np.random.SeedSequence(1))["counts"][0]
    assert (counts.sum(axis=1) == 10).all()
    assert np.allclose(counts.mean(axis=0), [2, 5, 3], atol=4 * (2.5 / 4000) ** 0.5)


def test_a_program_loads_where_stanli_fails(tmp_path, monkeypatch):
    def fail(**options):
        raise RuntimeError("unsupported function")

    monkeypatch.setattr(reference.stanli, "Model", fail)
    (tmp_path / "model.stan").write_text(DERIVED + "generated quantities { real y = x; }")
    with pytest.warns(UserWarning, match="stanli cannot run") as caught:
        program = coarea.from_stan(tmp_path / "model.stan").program
    assert ["not compared" in str(x.message) for x in caught] == [True, False]
    assert (program.derived, program.generate, program.verify) == (("t",), None, None)


def test_a_fault_of_stanlis_optimiser_reaches_no_draw(load):
    # Optimised, it never lowers `left`.
    model = load("""
    functions {
      array[] int shares_rng(vector p) {
        array[2] int counts = {0, 0}; int left = 10;
        for (k in 1:2) { if (p[k] > 0) counts[k] = binomial_rng(left, p[k]); left -= counts[k]; }
        return counts;
      }
    }
    parameters { real<lower=0, upper=1> p; }
    generated quantities { array[2] int counts = shares_rng([p, p / p]'); }""")
    counts = model.program.generate({"p": np.full((2, 20), 0.4)}, np.random.SeedSequence(1))[
        "counts"
    ]
    assert (counts.sum(axis=2) == 10).all()
    assert counts.std(axis=1).all()

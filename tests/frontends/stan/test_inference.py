"""Sampling and auditing Stan programs."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate

import coarea
from coarea.geometry.gram import Dense
from coarea.geometry.rank import Rows
from coarea.target.density import Density
from coarea.target.surface import Surface, coupled_parameters
from tests.support import assert_mean

STATEMENTS = """
data { int N; vector[N] y; array[N] int edge; }
parameters { real mu; real<lower=0> s; vector[N] t; vector[2] u; real<upper=mu> cut; }
transformed parameters { vector[N] z = exp(t); }
model {
  mu ~ normal(0, 1); cut ~ std_normal();
  target += exponential_lpdf(s | 1) - exponential_lccdf(0 | 1) + normal_lpdf(t | mu, s);
  for (n in 1:N) y[n] ~ normal(t[n], 0.5);
  for (n in 1:N) z[n] ~ gamma(2, 1);
  target += normal_lpdf(sum(t) | 0, 0.001 * N);
  u[1] ~ normal(square(u[2]), 0.01);
  target += log_mix(0.5, normal_lpdf(y[1] | mu, 1), normal_lpdf(y[1] | -mu, 1));
  target += -square(mu);
  LAST
}"""
DATA = {"N": 3, "y": [0.1, 0.5, -1], "edge": [2, 3, 1]}


def test_statements_are_told_apart(load):
    model = load(STATEMENTS.replace("LAST", ""), DATA)
    program, run = model.program, model.program.run.types
    assert program.derived == ("z",)
    assert program.likelihood == {"y", "densities (line 12)"}
    assert program.proper == {"mu", "s", "t"}
    assert run.subjects.keys() == {"y", "z", "sum(t)"}
    assert run.normals.keys() == {"mu", "t", "y", "sum(t)", "u[1] (line 11)"}
    assert program.observed["y"].tolist() == DATA["y"]
    assert model.prior().log_terms.types[0].keys() == run.terms.keys() - program.likelihood
    gap, scale = program.run(program.layout.unravel(np.arange(8.0))).normals["y"]
    assert (gap.tolist(), scale.tolist()) == ([-1.9, -2.5, -5], [0.5] * 3)


@pytest.mark.parametrize(
    "last",
    ["vector[N] d = t - t[edge]; target += -dot_self(d);", "if (y[1] > 0) target += -mu^2;"],
)
def test_the_prior_is_refused_where_an_increment_may_be_likelihood(last, load):
    with pytest.raises(coarea.ModelError, match=r"model\.stan:14 may be prior or likelihood"):
        load(STATEMENTS.replace("LAST", last), DATA).prior()


@pytest.mark.slow
def test_a_tight_statement_is_lifted_and_keeps_stans_posterior(load):
    model = load("""
    parameters { real x; real y; simplex[3] p; }
    model {
      x ~ std_normal(); y ~ std_normal(); p ~ dirichlet([1, 2, 5]');
      target += normal_lpdf(y - square(x) | 0, 0.001);
    }
    generated quantities {
      int count = poisson_rng(4 * p[3]); array[2] row_vector[2] table = {[x, y], [p[1], 7]};
    }""")
    trace = coarea.sample(model, draws=2000, seed=1)
    draws = {name: x.values for name, x in trace.posterior.data_vars.items()}
    assert trace.attrs["lifted"] == "model.stan:5"

    def moment(power):
        return integrate.quad(lambda x: x**power * np.exp(-(x**2 + x**4) / 2), -9, 9)[0]

    assert_mean(draws["y"], moment(2) / moment(0), 0.49)
    assert_mean(draws["p"][..., 2], 5 / 8, 4 / 5)
    assert_mean(draws["count"], 2.5)
    assert draws["count"].dtype.kind == "i"
    assert not np.array_equal(draws["count"][0], draws["count"][1])
    assert np.allclose(draws["table"][..., 0, 1], draws["y"])
    assert np.allclose(draws["table"][..., 1, 0], draws["p"][..., 0])


def test_the_surface_measure_on_a_unit_vector_is_arc_length(load):
    model = load("parameters { unit_vector[3] u; }")
    model = model.constrain(lambda p: p["u"][0] * p["u"][1], 0.2, measure="surface")
    density = Density.of(model)
    surface = Surface(Rows((0,)), Dense(None), coupled_parameters(model.program))
    point = np.array([1.0, 2.0, 2.0])
    u = point / 3
    slope = np.array([u[1], u[0], 0])
    tangential = np.linalg.norm(slope - u * (u @ slope))
    assert float(jax.jit(surface.half_log_gram)(density, point)) == pytest.approx(
        np.log(tangential)
    )


AUDITED = """
parameters { real<lower=0> a, b, c, d, e, f; real g, h, i; vector<lower=0, upper=1>[2] p; }
transformed parameters { real log_b = log(b); jacobian += -log_b; }
model {
  log(a) ~ student_t(4, 0, 1);
  log_b ~ student_t(4, 0, 1);
  target += student_t_lpdf(log(c) | 4, 0, 1) + log(c);
  d ~ exponential(1); log(d) ~ student_t(4, 0, 1);
  e + f ~ gamma(2, 1);
  e / (e + f) ~ beta(2, 2);
  target += log(abs(determinant([[1, 1], [f, -e]]))) - 2 * log(e + f);
  h ~ std_normal(); i ~ std_normal(); h * i ~ cauchy(0, 1);
  g * exp(h) ~ student_t(4, 0, 1); target += h;
  for (k in 1:2) { real q = logit(p[k]); q ~ logistic(0, 1); target += -log(p[k]) - log1m(p[k]); }
}"""


@pytest.mark.slow
def test_check_judges_each_statement_and_its_jacobian(load):
    report = coarea.check(load(AUDITED), seed=1)
    assert {(x.kind, x.quantity, x.source) for x in report.faults} == {
        ("missing_jacobian", "log(a)", "model.stan:5"),
        ("wrong_jacobian", "log(c)", "model.stan:7"),
    }
    others = {x.quantity: x for x in report.findings if not x.is_fault}
    right = {"log_b": 3, "e + f": 11, "e / (e + f)": 11, "g * exp(h)": 13, "q": 14}
    for name, line in right.items():
        assert f"already, at model.stan:{line}, and it is correct" in others[name].message
    assert "no Jacobian is due" in others["log(d)"].message
    assert (others["h * i"].kind, others["h * i"].source) == ("many_to_one", "model.stan:12")
    assert "model.stan:12: 'h * i' maps" in str(report)


def test_data_inside_a_left_side_are_not_lost(load):
    code = "data { vector[3] y; } parameters { real mu; } model { y - mu ~ std_normal(); }"
    model = load(code, {"y": [2.5, 3.0, 3.4]})
    with pytest.raises(coarea.ModelError, match=r"model\.stan:1 counts as prior"):
        model.set_prior("mu", dist.Normal())
    with pytest.raises(coarea.ModelError, match="would leave it out"):
        coarea.sample(model, log_likelihood=True)


def test_labelled_data_are_aligned(load):
    code = "data { vector[2] x, y; } parameters { real b; } model { y ~ normal(b * x, 1); }"
    model = load(code, {"x": pd.Series({"a": 1.0, "b": 2.0}), "y": pd.Series({"b": 5.0, "a": 3.0})})
    assert list(model.program.observed["y"]) == [3, 5]

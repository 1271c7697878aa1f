"""Loops, branches and calls. Loading compares each program with Stan."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coarea.compilation import equations
from coarea.target.density import Density

DATA = {"N": 12, "y": np.linspace(-1, 2, 12), "g": [1, 3, 2, 2, 1, 3, 3, 3, 1, 2, 3, 1]}
HEAD = """
data { int N; vector[N] y; array[N] int g; }
parameters { real a; real<lower=0> s; vector[N] v; }
"""
# The model block, and how many scans it needs.
LOOPS = {
    "independent": ("for (i in 1:N) y[i] ~ normal(a + v[g[i]], s);", 0),
    "products in each iteration": (
        "for (i in 1:N) { matrix[2, 2] m = [[a, v[i]], [y[i], s]]; "
        "target += sin(m * m * [v[i], 1]') + sum([[1, 2], [3, 5]] * m) * a; }",
        0,
    ),
    "a shared temporary": ("real m; for (i in 1:N) { m = a * v[i]; target += sin(m); }", 0),
    "sums by group": (
        "vector[3] t = rep_vector(a, 3); real u = 0; "
        "for (i in 1:N) { t[g[i]] += v[i]; u = u + v[i]^2 - s; } target += prod(t) * u;",
        0,
    ),
    "reading ahead": ("vector[N] w = v; for (i in 1:N-1) w[i] = w[i+1] * a; target += w^2;", 0),
    "a counter": (
        "int p = 1; for (i in 1:5) { segment(y, p, g[i]) ~ normal(v[i], s); p += g[i]; }",
        0,
    ),
    "triangular": ("for (i in 1:N) for (j in i+1:N) target += sin(v[i] * y[j]);", 0),
    "ragged locals": ("for (i in 1:N) { vector[g[i]] w = v[:g[i]]; target += prod(w) * i; }", 0),
    "branches on data": (
        "for (i in 1:N) { if (g[i] == 2) continue; "
        "target += i > 1 && y[i - 1] > 0 ? v[i - 1]^2 : a; }",
        0,
    ),
    "branches on parameters": (
        "for (i in 1:N) { real m; if (v[i] > 0) m = log(v[i]); else if (a > 0) m = sqrt(-v[i]); "
        "else continue; y[i] ~ normal(m, 2); }",
        0,
    ),
    "a recurrence": (
        "vector[N] e; e[1] = a; e[2] = s; "
        "for (t in 3:N) e[t] = v[t] + 0.5 * e[t-1] * tanh(e[t-2]); y ~ normal(e, s);",
        1,
    ),
    "an irregular recurrence": (
        "real m = a; for (t in 1:N) { if (g[t] != 2) m = log(1 + m^2) + v[t]; "
        "y[t] ~ normal(m, s); }",
        1,
    ),
    "a recurrence with a branch": (
        "real m = 0; for (t in 1:N) { if (m > 0) m = sqrt(m) - v[t]; else m += s; target += m; }",
        1,
    ),
    "recurrences side by side": (
        "matrix[3, N] e; for (k in 1:3) { e[k, 1] = v[k]; "
        "for (t in 2:N - k) e[k, t] = sin(e[k, t-1]) * a; target += e[k, N - k]; }",
        1,
    ),
    "a convolution": (
        "vector[N] e = v; for (t in 2:N) e[t] += 0.1 * dot_product(e[:t-1], tail(y, t-1)); "
        "e ~ normal(0, s);",
        1,
    ),
    "sums within a recurrence": (
        "vector[2] x = v[:2]; real total = 0; for (t in 1:N) { vector[2] z = rep_vector(0, 2); "
        "for (i in 1:2) for (j in 1:2) { z[i] += x[j] * v[i + 2 * j]; total += x[j]; } "
        "x = tanh(z); } target += total;",
        1,
    ),
    "break and while": (
        "int i = 0; while (1) { i += 1; if (g[i] == 2) break; target += v[i]^2; } "
        "for (k in 1:N) { if (k > 3) break; target += a * v[k]; }",
        0,
    ),
    "for each": ("for (u in v) target += cos(u); for (u in [[a, 1], [s, 2]]) target += u^2;", 0),
    "assigning to many": (
        "vector[N] w = v; matrix[2, 3] m = rep_matrix(a, 2, 3); w[{2, 1}] = w[:2]; w[4:6] *= s; "
        "m[2] = w[4:6]'; m[:, 2] ./= exp(w[:2]); target += m[2, 2] * w[1] + m[1, 2];",
        0,
    ),
    "truncation": (
        "y ~ normal(a, s) T[-2, 3]; s ~ normal(a, 2) T[0, ]; y[1] ~ logistic(a, s) T[, 4]; "
        "for (i in 1:N) g[i] ~ poisson(s) T[1, 5]; g[1] ~ poisson(s) T[1, ];",
        0,
    ),
}


def scans(model):
    jaxpr = model.log_terms.code.jaxpr
    return sum(equation.primitive.name == "scan" for equation in equations(jaxpr))


@pytest.mark.parametrize("case", LOOPS)
def test_loops_are_vectorised_or_scanned(case, load):
    body, expected = LOOPS[case]
    model = load(f"{HEAD} model {{ {body} }}", DATA)
    assert scans(model) == expected
    assert len(model.log_terms.code.jaxpr.eqns) < 300


def test_a_long_loop_is_no_longer_a_program_than_a_short_one(load):
    def length(n):
        data = {"N": n, "y": np.sin(np.arange(n)), "g": 1 + np.arange(n) ** 2 // 7 % 3}
        body = LOOPS["independent"][0] + LOOPS["a recurrence"][0]
        return len(load(f"{HEAD} model {{ {body} }}", data).log_terms.code.jaxpr.eqns)

    assert length(5000) == length(50)


FUNCTIONS = """
functions {
  real huber(real x) { if (abs(x) < 0.5) return x^2; if (x > 0) return sqrt(x); return -x; }
  real huber(vector x) { real t = 0; for (u in x) t += huber(u); return t; }
  int factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
  int first(array[] int g, int k) { for (i in 1:size(g)) if (g[i] == k) return i; return 1; }
  real wave_lpdf(real y, real m) { return cos(y - m); }
  real wave_lcdf(real y, real m) { return -m^2; }
  real wave_lccdf(real y, real m) { return -square(m - y); }
  void shrink_lp(vector x, real s) { x ~ normal(0, s); }
  real positive_jacobian(real x) { jacobian += x; return exp(x); }
  real part(array[] int g, int from, int to, vector v) { return sum(v[g]) * (to - from + 1); }
}
"""


def test_functions_of_the_program(load):
    body = """
    transformed parameters { real e = positive_jacobian(a); jacobian += -square(v); }
    model {
      target += huber(v) * factorial(4) + reduce_sum(part, g, N, v);
      for (k in 1:3) target += v[first(g, k)] * k;
      profile("waves") { for (i in 1:N) y[i] ~ wave(e) T[-3, ]; }
      shrink_lp(v, s);
    }"""
    program = load(FUNCTIONS + HEAD + body, DATA).program
    free = {"a": 0.3, "s": 0.0, "v": np.arange(12.0)}
    added = {
        name: float(x.sum()) for name, x in program.run(free).terms.items() if "jacobian" in name
    }
    assert sorted(added.values()) == pytest.approx([-506.0, 0.3])


def test_random_transformed_data_and_empty_data(load):
    code = """
    data { int N; array[N] int y; }
    transformed data { array[2] int k = poisson_rng({40, 4}); matrix[1, 2] m = [[k[1], k[2]]]; }
    parameters { simplex[1] one; vector[3] p; }
    model { y ~ poisson(p[1]); target += poisson_lpmf(y | p[2]); k ~ poisson(p[:2] .* m[1]');
    p ~ uniform(0, one[1]); }"""
    program = load(code, {"N": 0, "y": []}).program
    assert (program.parameters, program.likelihood) == (("p",), {"k"})
    assert program.observed["k"][0] > program.observed["k"][1]


def test_rejections_and_bounds_give_no_density(load):
    model = load("""
    parameters { real a, b, c; }
    transformed parameters { real<upper=1> d = a * b; ordered[2] o = [c, 1.5]'; }
    model { if (a < -1) reject("low: ", a); 1 + b ~ exponential(1); }""")
    points = [[0, 0, 0], [2, 1, 0], [0, 0, 2], [-2, 0, 0], [0, -2, 0]]
    values = jax.vmap(Density.of(model).log_unconstrained)(np.array(points, float))
    assert values.tolist() == [-1, *[-np.inf] * 4]


ODE = """
functions {
  vector decay(real t, vector y, real k, real r) { return [-k * y[1], r * (y[1] - y[2])]'; }
}
parameters { real<lower=0> k; vector[2] start; }
transformed parameters { array[2] vector[2] y = SOLVER(decay, start, 0, {0.5, 2.0}, k, RATE); }
model { y[:, 2] ~ normal(1, 1); }
"""


@pytest.mark.parametrize(("solver", "rate"), [("ode_rk45", 3), ("ode_bdf", 10**7)])
def test_differential_equations_have_their_exact_solution(solver, rate, load):
    program = load(ODE.replace("SOLVER", solver).replace("RATE", str(rate))).program

    def at_the_end(log_k):
        return program.values({"k": log_k, "start": np.array([1.0, 0.0])})["y"][1, 1]

    def exact(log_k):
        k = jax.numpy.exp(log_k)
        return rate / (rate - k) * (jax.numpy.exp(-2 * k) - np.exp(-2.0 * rate))

    # The surface measure differentiates a constraint twice.
    order = 2 if solver == "ode_rk45" else 0
    for _ in range(order):
        at_the_end, exact = jax.grad(at_the_end), jax.grad(exact)
    assert float(jax.jit(at_the_end)(0.2)) == pytest.approx(float(exact(0.2)), rel=1e-4)


INDEXES = st.sampled_from(["i", "i - 1", "i + 1", "g[i]", "N + 1 - i", "2"])
READS = st.builds("{}[{}]".format, st.sampled_from("vwx"), INDEXES) | st.sampled_from(["m", "a"])
WRITES = st.builds("{}[{}]".format, st.sampled_from("wx"), INDEXES) | st.just("m")
GUARDS = st.sampled_from(["", "", "if (g[i] > 1)", "if (v[i] > 0)", "for (j in 1:g[i])"])
STATEMENTS = st.builds(
    "{} {} {} sin({}) + 0.5 * {};".format,
    GUARDS,
    WRITES,
    st.sampled_from(["=", "+="]),
    READS,
    READS,
)


@settings(max_examples=8)
@given(st.lists(STATEMENTS, min_size=1, max_size=3))
def test_any_loop_gives_the_result_of_running_it_in_order(load, statements):
    body = f"""vector[N] w = v, x = y; real m = s;
    for (i in 2:N - 1) {{ {" ".join(statements)} }} target += sin(y' * w + v' * x + m);"""
    assert load(f"{HEAD} model {{ {body} }}", DATA).program.layout.size == 14

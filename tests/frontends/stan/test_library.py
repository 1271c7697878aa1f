"""Every built-in function agrees with Stan's in value and gradient."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import stanli

from coarea.frontends.stan.library import builtin, cumulative, multivariate, univariate
from coarea.target.density import Density

EXPRESSIONS = {
    "operators": """
        -a^2 + 2^-a + 7 %/% 2 * x + (-7 % 3) * x + (-7) / 2 * x + (x > 0) * a + !(x < 0) * b;
        sum(v .* w ./ (1 + exp(v))); sum(exp(v) .^ w); v' * M * w; sum(v * w'); sum(M * M');
        sum(S \\ v); sum(v' / S); sum(M / S); sum(a - M / b); [1, 2, x] * [[a], [b], [3]] * [a]';
        x > 0 && a < 1 || b > 1 ? a : x; add(a, b) * subtract(a, x) + divide(a, b);
        sum(elt_divide(elt_multiply(v, w), exp(v))); sum(multiply(M, v)); pow(a, x) + pow(x, 3)""",
    "numbers": """
        acos(p) + acosh(1 + a) + asin(p) + asinh(x) + atan(x) + atan2(x, a) + atanh(p) + cbrt(a);
        ceil(x) + floor(a) + round(3 * x) + trunc(3 * x) + step(x) + int_step(x) + abs(x);
        cos(x) + cosh(x) + sin(x) + sinh(x) + tan(p) + tanh(x) + exp2(x) + expm1(x) + square(x);
        digamma(a) + trigamma(a) + lgamma(a) + tgamma(a) + lbeta(a, b) + beta(a, b);
        erf(x) + erfc(a) + Phi(x) + Phi_approx(x) + inv_Phi(p) + inv_erfc(p) + std_normal_qf(p);
        fmax(x, a) + fmin(x, b) + fmod(a, b) + fdim(a, b) + fma(a, b, x) + hypot(a, x);
        log10(a) + log2(b) + log1p(a) + log1m(p) + logit(p) + inv_logit(x) + inv_cloglog(x);
        inv(a) + inv_sqrt(a) + inv_square(b) + sqrt(a) + ldexp(x, 2) + lchoose(5 + a, p);
        log1m_exp(-a) + log1p_exp(x) + log_diff_exp(a, -b) + log_inv_logit(x) + log1m_inv_logit(a);
        log_inv_logit_diff(a, -b) + lmultiply(a, b) + binary_log_loss(1, p);
        falling_factorial(4 + a, 2) + rising_factorial(a, 3) + log_falling_factorial(4 + a, 2);
        log_rising_factorial(a, b) + gamma_p(2, a) + gamma_q(3, b) + inc_beta(2, 3, p);
        x * (choose(5, 2) + is_inf(positive_infinity()) + is_nan(not_a_number()));
        x * (e() + pi() + sqrt2() + log2() + log10() + machine_precision());
        fmax(x, negative_infinity()) + log_sum_exp(x, a) + log_mix(p, x, a)""",
    "containers": """
        append_row(v, a)[4] + append_row(M, v')[4, 2] + append_col(M, v)[2, 4];
        append_col(a, v')[2] + append_array({a}, {b, x})[2] + cumulative_sum(v)[2] + reverse(v)[1];
        x * (rows(M) + cols(v) + size(M) + num_elements(v) + dims(M)[2] + rows(M[2:3] * v));
        max(v) + min(M) + mean(w) + sd(v) + variance(M) + prod(v) + norm1(v) + norm2(w);
        log_sum_exp(M) + softmax(v)[2] + log_softmax(v)[1] + log_mix(s, v);
        rep_array(v, 2)[2, 3] + rep_matrix(v, 2)[3, 1] + rep_matrix(w', 2)[2, 3];
        rep_vector(a, 2)[2] + rep_row_vector(b, 2)[1] + rep_matrix(x, 2, 3)[1, 3];
        sort_asc(v)[1] + sort_desc(w)[1];
        v[sort_indices_asc({3, 1, 2})[1]] + w[sort_indices_desc({3, 1, 2})[2]];
        to_vector(M)[2] + to_row_vector(M)[4] + to_array_1d(M)[3] + to_array_2d(M)[1, 2];
        to_matrix(M[1:2], 3, 2)[3, 1] + to_matrix({a, b, x, p}, 2, 2, 0)[1, 2];
        head(v, 2)[2] + tail(v, 2)[1] + segment(w, 2, 2)[1] + row(M, 2)[1] + col(M, 3)[1];
        sub_row(M, 2, 2, 2)[1] + sub_col(M, 2, 1, 2)[2] + block(M, 2, 1, 2, 2)[1, 2];
        M[{3, 1}, {2, 2}][2, 1] + M[:, 2][3] + M[2:, :2][1, 2] + v[{3, 3, 1}][3] + sum(v[3:2]);
        v' * (zeros_vector(3) + ones_vector(3) + one_hot_vector(3, 2) + linspaced_vector(3, 1, 5));
        (zeros_row_vector(3) + ones_row_vector(3) + one_hot_row_vector(3, 1)) * uniform_simplex(3);
        x * (linspaced_row_vector(3, 0, 1)[2] + zeros_array(2)[1] + ones_array(2)[1]);
        x * (one_hot_array(2, 2)[2] + linspaced_array(1, 2, 3)[1] + identity_matrix(2)[2, 2]);
        x * (ones_int_array(2)[1] + zeros_int_array(2)[2])""",
    "matrices": """
        add_diag(M, a)[2, 2] + add_diag(M, v)[3, 3] + diag_matrix(v)[2, 2] + diagonal(M)[2];
        chol2inv(L)[1, 2] + cholesky_decompose(S)[3, 2] + inverse(S)[1, 2] + inverse_spd(S)[3, 1];
        columns_dot_product(M, S)[2] + columns_dot_self(M)[1] + rows_dot_product(M, S)[2];
        rows_dot_self(M)[3] + crossprod(M)[1, 2] + tcrossprod(M)[1, 2] + transpose(M)[1, 2];
        determinant(M) + log_determinant(S) + log_determinant_spd(S) + trace(M);
        diag_pre_multiply(v, M)[1, 2] + diag_post_multiply(M, v)[1, 2];
        distance(v, w) + squared_distance(v, w) + dot_product(v, w) + dot_self(v);
        eigenvalues_sym(S)[1] + square(eigenvectors_sym(S)[1, 2]); matrix_power(M, 3)[1, 2];
        mdivide_left(S, v)[1] + mdivide_left_spd(S, M)[1, 2] + mdivide_left_tri_low(L, v)[3];
        mdivide_right(v', S)[1] + mdivide_right_spd(M, S)[1, 2] + mdivide_right_tri_low(M, L)[2, 1];
        multiply_lower_tri_self_transpose(M)[2, 3] + symmetrize_from_lower_tri(M)[1, 3];
        quad_form(M, v) + quad_form_sym(S, M)[1, 2] + quad_form_diag(M, v)[1, 2];
        trace_quad_form(M, S); csr_matrix_times_vector(2, 3, v, {1, 3, 2}, {1, 3, 4}, w)[1];
        gp_exp_quad_cov({1.0, 2.5}, a, b)[1, 2] + gp_exponential_cov({v, w}, a, b)[1, 2];
        gp_matern32_cov({1.0, 2.5}, a, b)[1, 2] + gp_matern52_cov({1.0, 2.5}, a, b)[2, 1]""",
    "exponentials": """
        matrix_exp(M)[1, 2]; matrix_exp_multiply(M, S)[1, 2];
        scale_matrix_exp_multiply(p, M, S)[2, 1]""",
    "continuous": """
        beta_lpdf(p | a, b); beta_proportion_lpdf(s | p, a); cauchy_lpdf(v | x, a);
        chi_square_lpdf(a | b); double_exponential_lpdf(v | w, a); exponential_lpdf(a | b);
        exp_mod_normal_lpdf(x | p, a, b); frechet_lpdf(a | 1 + p, b); gamma_lpdf(s | a, b);
        gumbel_lpdf(x | p, a); inv_chi_square_lpdf(a | b); inv_gamma_lpdf(p | a, b);
        logistic_lpdf(v | x, a); loglogistic_lpdf(p | a, b); lognormal_lpdf(a | x, b);
        normal_lpdf(v | w, s); pareto_lpdf(1 + a | p, b); pareto_type_2_lpdf(a | -p, b, p);
        rayleigh_lpdf(a | b); scaled_inv_chi_square_lpdf(p | a, b); std_normal_lpdf(v);
        skew_double_exponential_lpdf(v | x, a, p); skew_normal_lpdf(x | p, a, b);
        student_t_lpdf(v | a, x, b); uniform_lpdf(p | -a, 1 + b); von_mises_lpdf(x | p, a);
        weibull_lpdf(p | a, b); x * normal_lupdf(a | 0, 2); normal_id_glm_lpdf(v | M, x, w, a)""",
    "discrete": """
        bernoulli_lpmf({0, 1, 1} | p) + bernoulli_lpmf({0, 1, 1} | s); bernoulli_logit_lpmf(0 | v);
        beta_binomial_lpmf(k | 4, a, b); binomial_lpmf(k | 3, p); binomial_logit_lpmf(k | 5, v);
        neg_binomial_lpmf(k | a, b); neg_binomial_2_lpmf(k | a, b); poisson_lpmf(k | s);
        neg_binomial_2_log_lpmf(k | v, a); poisson_log_lpmf(k | x); categorical_lpmf(k | s);
        categorical_logit_lpmf(2 | v); multinomial_lpmf(k | s); multinomial_logit_lpmf(k | v);
        dirichlet_multinomial_lpmf(k | exp(v)); ordered_logistic_lpmf(k | v, [x, x + a]');
        ordered_probit_lpmf(k | v, [x, x + a]'); bernoulli_logit_glm_lpmf({0, 1, 1} | M, x, v);
        binomial_logit_glm_lpmf(k | {4, 4, 4}, M, x, v); poisson_log_glm_lpmf(k | M, w, v);
        neg_binomial_2_log_glm_lpmf(k | M, x, v, a); categorical_logit_glm_lpmf(k | M, v, S);
        ordered_logistic_glm_lpmf(k | M, v, [x, x + a]')""",
    "multivariate": """
        dirichlet_lpdf(s | exp(v)); multi_normal_lpdf({v, s} | w, S);
        multi_normal_prec_lpdf(v | w, S); multi_normal_cholesky_lpdf(v | {w, s}, L);
        multi_student_t_lpdf(v | a, w, S); multi_student_t_cholesky_lpdf(v | a, w, L);
        lkj_corr_cholesky_lpdf(C | a); lkj_corr_lpdf(multiply_lower_tri_self_transpose(C) | a);
        wishart_lpdf(S | 3 + a, add_diag(S, b)); inv_wishart_lpdf(S | 3 + a, add_diag(S, b));
        wishart_cholesky_lpdf(L | 3 + a, C); inv_wishart_cholesky_lpdf(L | 3 + a, C);
        hmm_marginal(M, [s', softmax(v)', softmax(w)'], s)""",
    "tails": """
        bernoulli_lcdf(0 | p); cauchy_lccdf(x | p, a); chi_square_lcdf(a | 3);
        double_exponential_lcdf(v | x, a); exponential_lcdf(a | b); frechet_lccdf(1 + p | 2, b);
        gamma_lccdf(p | 2, b); gumbel_lcdf(x | p, 1 + a); inv_chi_square_lcdf(a | 3);
        inv_gamma_lcdf(1 + p | 2, b); logistic_lccdf(x | p, a); lognormal_lcdf(a | x, 1 + b);
        normal_cdf(v | x, 1 + a); pareto_lcdf(1 + a | p, b); pareto_type_2_lccdf(a | -p, b, p);
        poisson_lcdf(k | a); rayleigh_lccdf(a | b); std_normal_lccdf(x); weibull_lcdf(p | a, b);
        uniform_lcdf(p | -a, 1 + b); binomial_lcdf(k | 5, p); beta_lcdf(p | 2, 3);
        neg_binomial_lccdf(k | 2, b); neg_binomial_2_lcdf(k | a, 3); student_t_lcdf(0 | 3, x, a)""",
    "tails in their shapes": "student_t_lccdf(v | a, x, b); gamma_lcdf(p | a, b)",
}


def listed(expressions):
    return [expression.strip() for expression in expressions.split(";")]


def program(expressions):
    # A product shows a wrong constant, which a sum would hide.
    statements = "".join(f"target += (2 + sin(x)) * ({one});\n" for one in expressions)
    return f"""
    transformed data {{ array[3] int k = {{1, 3, 2}}; }}
    parameters {{
      real x; real<lower=0> a, b; real<lower=0, upper=1> p; vector[3] v, w; matrix[3, 3] M;
      simplex[3] s; cholesky_factor_corr[3] C;
    }}
    model {{ matrix[3, 3] S = add_diag(tcrossprod(M), 1), L = diag_pre_multiply(1 + s, C);
    {statements}}}"""


QUICK_GROUPS = ("operators", "exponentials", "containers")


@pytest.mark.parametrize(
    "group",
    [x if x in QUICK_GROUPS else pytest.param(x, marks=pytest.mark.slow) for x in EXPRESSIONS],
)
def test_functions_match_stan(group, load):
    expressions = listed(EXPRESSIONS[group])
    model = load(program(expressions))
    assert len(set(model.program.sources.values())) >= len(expressions) - 1


def test_no_function_goes_untested():
    used = set(re.findall(r"(\w+)\(", "".join(EXPRESSIONS.values()) + program([])))
    assert builtin.FUNCTIONS.keys() - used <= {"exp", "log", "sum"} & builtin.FUNCTIONS.keys()
    families = [*univariate.FAMILIES, *multivariate.FAMILIES, *builtin.REGRESSIONS]
    assert [x for x in families if not {f"{x}_lpdf", f"{x}_lpmf"} & used] == []
    assert [x for x in cumulative.TAILS if not {f"{x}_lcdf", f"{x}_lccdf", f"{x}_cdf"} & used] == []


BOUNDED = """
parameters {
  real<lower=1> a; real<upper=a> b; real<lower=b, upper=a> c; real<offset=c, multiplier=a> d;
  vector<lower=[0, negative_infinity()]', upper=[positive_infinity(), 2]'>[2] v;
  array[2] matrix<lower=0>[2, 3] m; vector[0] none; ordered[3] o; positive_ordered[2] q;
  cholesky_factor_cov[3, 2] f; unit_vector[3] u;
}
model {
  target += a * b + c * d + prod(v) + m[2, 1, 3] * m[1, 2, 1] + o[3] * q[2] + f[3, 1] * u[2];
}
"""


def test_bounds_have_stans_jacobians(load):
    density, stan = Density.of(load(BOUNDED)), stanli.Model(stan_code=BOUNDED)
    evaluate = jax.jit(lambda x: (density.values(x), density.log_unconstrained(x)))
    for point in np.random.default_rng(1).normal(size=(3, density.layout.size)):
        values, ours = evaluate(point)
        values["u"] = density.layout.unravel(point)["u"]
        lengths = np.linalg.norm(values["u"])
        given = {x: np.asarray(values[x]).tolist() for x in values}
        theirs = stan.unconstrain(given | {"none": [], "u": values["u"] / lengths})
        theirs[-3:] *= lengths
        assert float(ours) == pytest.approx(stan.log_prob_grad(theirs)[0])


FREE_ENTRIES = {
    "simplex[4]": lambda x: x[:-1],
    "sum_to_zero_vector[4]": lambda x: x[:-1],
    "sum_to_zero_matrix[3, 2]": lambda x: x[:-1, :-1],
    "row_stochastic_matrix[2, 3]": lambda x: x[:, :-1],
    "column_stochastic_matrix[3, 2]": lambda x: x[:-1],
    "cov_matrix[3]": lambda x: x[np.tril_indices(3)],
    "corr_matrix[3]": lambda x: x[np.tril_indices(3, -1)],
    "cholesky_factor_corr[3]": lambda x: x[np.tril_indices(3, -1)],
}


@pytest.mark.slow
def test_constrained_types_are_uniform_in_their_free_entries(load):
    declared = " ".join(f"{kind} x{i};" for i, kind in enumerate(FREE_ENTRIES))
    program = load(f"parameters {{ {declared} }} model {{ }}").program

    @jax.jit
    def error(point):
        def entries(point):
            values = program.values(program.layout.unravel(point))
            picked = [pick(values[f"x{i}"]).ravel() for i, pick in enumerate(FREE_ENTRIES.values())]
            return jax.numpy.concatenate(picked)

        run = program.run(program.layout.unravel(point))
        again = program.layout.ravel(program.unconstrain(run.values))
        claimed = sum(x.sum() for x in run.log_jacobians.values())
        return jax.numpy.linalg.slogdet(jax.jacfwd(entries)(point))[1] - claimed, again

    points = np.random.default_rng(1).normal(size=(3, program.layout.size))
    errors, again = zip(*map(error, points), strict=True)
    assert np.ptp(errors) < 1e-8
    assert np.allclose(again, points)


def test_the_manual_lists_every_function():
    listed = re.findall(r"`(\w+)`", (Path(__file__).parents[3] / "docs/stan.md").read_text("utf-8"))
    assert {*builtin.FUNCTIONS, *univariate.FAMILIES, *multivariate.FAMILIES} <= set(listed)

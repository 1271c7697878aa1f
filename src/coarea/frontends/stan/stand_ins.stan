// Built-in functions that stanli lacks or gets wrong, as Stan defines them.
// Each paragraph is one function.

matrix coarea_chol2inv(matrix L) {
  for (j in 2:cols(L)) if (sum(abs(L[:(j - 1), j])) != 0) reject("not lower triangular");
  return crossprod(mdivide_left_tri_low(L, identity_matrix(cols(L))));
}

// The Faddeev-LeVerrier recursion needs no pivots.
real coarea_determinant(matrix A) {
  int n = rows(A);
  matrix[n, n] M = rep_matrix(0, n, n);
  real c = 1;
  for (k in 1:n) {
    M = A * add_diag(M, c);
    c = -sum(diagonal(M)) / k;
  }
  return (n % 2 == 0 ? 1 : -1) * (2 * step(c) - 1) * exp(log_determinant(A));
}

real coarea_distance(vector x, vector y) { return sqrt(squared_distance(x, y)); }
real coarea_distance(vector x, row_vector y) { return sqrt(squared_distance(x, y)); }
real coarea_distance(row_vector x, vector y) { return sqrt(squared_distance(x, y)); }
real coarea_distance(row_vector x, row_vector y) { return sqrt(squared_distance(x, y)); }

// stanli takes the first length scale for all of them, and has no covariance between two sets.
// This paragraph stands for each kernel.
matrix coarea_gp_KERNEL_cov(array[] real x, real s, real l) { return gp_KERNEL_cov(x, s, l); }
matrix coarea_gp_KERNEL_cov(array[] vector x, real s, real l) { return gp_KERNEL_cov(x, s, l); }
matrix coarea_gp_KERNEL_cov(array[] vector x, real s, array[] real l) {
  return coarea_KERNEL(coarea_squares(x, x, s, l)) * square(s);
}
matrix coarea_gp_KERNEL_cov(array[] vector x, array[] vector y, real s, array[] real l) {
  return coarea_KERNEL(coarea_squares(x, y, s, l)) * square(s);
}
matrix coarea_gp_KERNEL_cov(array[] vector x, array[] vector y, real s, real l) {
  return coarea_KERNEL(coarea_squares(x, y, s, rep_array(l, dims(x)[2]))) * square(s);
}
matrix coarea_gp_KERNEL_cov(array[] real x, array[] real y, real s, real l) {
  if (!(s > 0 && l > 0)) reject("not positive");
  return coarea_KERNEL(square(coarea_differences(x, y) / l)) * square(s);
}

matrix coarea_differences(array[] real x, array[] real y) {
  return rep_matrix(to_vector(x), size(y)) - rep_matrix(to_row_vector(y), size(x));
}

matrix coarea_squares(array[] vector x, array[] vector y, real s, array[] real l) {
  matrix[size(x), size(y)] total = rep_matrix(0, size(x), size(y));
  if (dims(x)[2] != size(l) || dims(y)[2] != size(l)) reject("sizes differ");
  for (d in 1:size(l)) if (!(s > 0 && l[d] > 0)) reject("not positive");
  for (d in 1:size(l)) total += square(coarea_differences(x[:, d], y[:, d]) / l[d]);
  return total;
}

matrix coarea_exp_quad(matrix squares) { return exp(-0.5 * squares); }

matrix coarea_exponential(matrix squares) { return exp(-sqrt(squares)); }

matrix coarea_matern32(matrix squares) {
  return (1 + sqrt(3 * squares)) .* exp(-sqrt(3 * squares));
}

matrix coarea_matern52(matrix squares) {
  return (1 + sqrt(5 * squares) + 5 * squares / 3) .* exp(-sqrt(5 * squares));
}

real coarea_hmm_marginal(matrix log_omegas, matrix Gamma, vector rho) {
  vector[rows(rho)] logs = log(rho) + log_omegas[:, 1];
  real zero = coarea_zero_if_simplex(rho);
  for (k in 1:rows(Gamma)) zero += coarea_zero_if_simplex(Gamma[k]');
  for (t in 2:cols(log_omegas)) {
    real top = log_sum_exp(logs);
    logs = log(Gamma' * exp(logs - top)) + top + log_omegas[:, t];
  }
  return log_sum_exp(logs) + zero;
}

real coarea_zero_if_simplex(vector p) {
  real excess = sum(abs(p)) - 1, deficit = 1 - sum(p);
  if (!(excess <= 1e-8 && deficit <= 1e-8)) reject("not a simplex");
  return 0;
}

real coarea_inc_beta(real a, real b, real x) { return beta_cdf(x | a, b); }

int coarea_int_step(real x) { return x > 0; }

real coarea_log_determinant_spd(matrix A) { return 2 * sum(log(diagonal(cholesky_decompose(A)))); }

// This paragraph stands for each type of weights.
real coarea_log_mix(WEIGHTS p, vector x) { return coarea_mixture(to_vector(p), x); }
real coarea_log_mix(WEIGHTS p, row_vector x) { return coarea_mixture(to_vector(p), x'); }
real coarea_log_mix(WEIGHTS p, array[] real x) { return coarea_mixture(to_vector(p), to_vector(x)); }
real coarea_log_mix(WEIGHTS p, array[] vector x) {
  real total = 0;
  for (n in 1:size(x)) total += coarea_mixture(to_vector(p), x[n]);
  return total;
}
real coarea_log_mix(WEIGHTS p, array[] row_vector x) {
  real total = 0;
  for (n in 1:size(x)) total += coarea_mixture(to_vector(p), x[n]');
  return total;
}

real coarea_mixture(vector p, vector x) {
  for (k in 1:rows(p)) {
    if (!(p[k] >= 0 && p[k] <= 1 && abs(x[k]) < positive_infinity())) reject("out of range");
  }
  return log_sum_exp(log(p) + x);
}

matrix coarea_matrix_exp_multiply(matrix A, matrix B) { return matrix_exp(A) * B; }

matrix coarea_matrix_power(matrix A, int n) {
  matrix[rows(A), rows(A)] power = identity_matrix(rows(A));
  if (n < 0 || rows(A) != cols(A)) reject("no such power");
  for (k in 1:n) power = power * A;
  return power;
}

array[] int coarea_multinomial_rng(vector p, int n) {
  array[rows(p)] int counts = rep_array(0, rows(p));
  int left = n;
  if (n < 0 || coarea_zero_if_simplex(p) != 0) reject("out of range");
  for (k in 1:rows(p)) {
    counts[k] = binomial_rng(left, fmin(p[k] / sum(p[k:]), 1));
    left -= counts[k];
  }
  return counts;
}

real coarea_norm1(vector x) { return sum(abs(x)); }
real coarea_norm1(row_vector x) { return sum(abs(x)); }
real coarea_norm1(array[] real x) { return sum(abs(x)); }

real coarea_norm2(vector x) { return sqrt(dot_self(x)); }
real coarea_norm2(row_vector x) { return sqrt(dot_self(x)); }
real coarea_norm2(array[] real x) { return sqrt(dot_self(to_vector(x))); }

matrix coarea_scale_matrix_exp_multiply(real t, matrix A, matrix B) { return matrix_exp(t * A) * B; }

row_vector coarea_sub_row(matrix A, int i, int j, int n) { return A[i, j:(j + n - 1)]; }

matrix coarea_symmetrize_from_lower_tri(matrix A) {
  matrix[rows(A), rows(A)] B;
  if (rows(A) != cols(A)) reject("not square");
  for (i in 1:rows(A)) for (j in 1:rows(A)) B[i, j] = A[max(i, j), min(i, j)];
  return B;
}

array[,] real coarea_to_array_2d(matrix A) {
  array[rows(A), cols(A)] real B;
  for (i in 1:rows(A)) for (j in 1:cols(A)) B[i, j] = A[i, j];
  return B;
}

real coarea_trace(matrix A) { return sum(diagonal(A)); }

real coarea_trace_quad_form(matrix A, matrix B) { return sum(B .* (A * B)); }
real coarea_trace_quad_form(matrix A, vector b) { return quad_form(A, b); }

// For `jacobian +=`. stanli cannot run a void function that is overloaded.
real coarea_jacobian_lp(real x) { target += x; return 0; }
real coarea_jacobian_lp(vector x) { target += x; return 0; }
real coarea_jacobian_lp(row_vector x) { target += x; return 0; }
real coarea_jacobian_lp(matrix x) { target += x; return 0; }
real coarea_jacobian_lp(array[] real x) { target += x; return 0; }

// ON DEMAND: stanli runs the rest in most places, so they stand in only where it has failed.

vector coarea_csr_matrix_times_vector(
  int m, int n, vector w, array[] int v, array[] int u, vector b
) {
  vector[m] product = zeros_vector(m);
  for (i in 1:m) for (k in u[i]:(u[i + 1] - 1)) product[i] += w[k] * b[v[k]];
  return product;
}

real coarea_log_mix_of_two(real p, real x, real y) { return log_sum_exp(log(p) + x, log1m(p) + y); }

int coarea_prod(array[] int x) { return prod(x); }
real coarea_prod(array[] real x) { return prod(x); }
real coarea_prod(vector x) { return prod(x); }
real coarea_prod(row_vector x) { return prod(x); }
real coarea_prod(matrix x) { return prod(to_vector(x)); }

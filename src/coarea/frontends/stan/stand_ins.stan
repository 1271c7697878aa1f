// Stan's definitions of built-in functions that stanli lacks. Each paragraph is one function.

matrix coarea_chol2inv(matrix L) { return inverse_spd(multiply_lower_tri_self_transpose(L)); }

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
real coarea_distance(row_vector x, row_vector y) { return sqrt(squared_distance(x, y)); }

real coarea_hmm_marginal(matrix log_omegas, matrix Gamma, vector rho) {
  vector[rows(rho)] logs = log(rho) + log_omegas[:, 1];
  for (t in 2:cols(log_omegas)) {
    real top = log_sum_exp(logs);
    logs = log(Gamma' * exp(logs - top)) + top + log_omegas[:, t];
  }
  return log_sum_exp(logs);
}

real coarea_inc_beta(real a, real b, real x) { return beta_cdf(x | a, b); }

int coarea_int_step(real x) { return x > 0; }

real coarea_log_determinant_spd(matrix A) { return 2 * sum(log(diagonal(cholesky_decompose(A)))); }

real coarea_log_mix(vector p, vector x) { return log_sum_exp(log(p) + x); }
real coarea_log_mix(vector p, array[] real x) { return log_sum_exp(log(p) + to_vector(x)); }

matrix coarea_matrix_exp_multiply(matrix A, matrix B) { return matrix_exp(A) * B; }

matrix coarea_matrix_power(matrix A, int n) {
  matrix[rows(A), rows(A)] power = identity_matrix(rows(A));
  for (k in 1:n) power = power * A;
  return power;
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

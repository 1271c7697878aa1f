data {
  int N;
  vector[N] by_row, by_column;
}
parameters {
  matrix<lower=0>[N, N] x;
}
model {
  to_vector(x) ~ gamma(3, 1);
  by_row ~ normal(x * ones_vector(N), 1e-3 * by_row);
  by_column ~ normal(x' * ones_vector(N), 1e-3 * by_column);
}

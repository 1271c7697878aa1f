data {
  int N;
  array[N] int region;
  vector[N] direct, error;
  matrix[4, N] weights;
  vector[4] benchmarks;
  real scale;
}
parameters {
  vector[4] m;
  real<lower=0> s;
  vector[N] u;
}
model {
  vector[N] spending = exp(u);
  m ~ std_normal();
  s ~ std_normal();
  u ~ normal(m[region], s);
  direct ~ normal(spending, error);
  benchmarks ~ normal(weights * spending, scale);
}

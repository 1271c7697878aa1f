// The words in capitals are filled in for the zero-sum type or for the soft form.
data {
  int N, edges, K;
  array[edges] int first, second;
  array[N] int counts;
  vector[N] log_exposure;
  matrix[N, K] covariates;
  real scaling, prior_scale;
}
parameters {
  real b0;
  vector[K] b1;
  real<lower=0> sigma;
  real<lower=0, upper=1> rho;
  vector[N] theta;
  PHI_TYPE[N] phi;
}
model {
  vector[N] offsets = log_exposure + b0 + sigma * sqrt(1 - rho) * theta
                      + sigma * sqrt(rho / scaling) * phi;
  if (K > 0) {
    offsets += covariates * b1;
  }
  b0 ~ normal(0, prior_scale);
  b1 ~ normal(0, prior_scale);
  sigma ~ normal(0, prior_scale);
  rho ~ beta(0.5, 0.5);
  theta ~ std_normal();
  target += -0.5 * dot_self(phi[first] - phi[second]);
  PENALTY
  counts ~ poisson_log(offsets);
}

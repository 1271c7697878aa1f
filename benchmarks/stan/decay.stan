data {
  int N;
  vector[N] times, y;
}
parameters {
  vector<lower=0>[3] amounts, rates;
  real<lower=0> sigma;
}
model {
  amounts ~ lognormal(-0.5, 0.7);
  rates ~ lognormal(log([0.3, 1.5, 3.0]'), 0.25);
  sigma ~ normal(0, 0.1);
  y ~ normal(exp(-times * rates') * amounts, sigma);
}

// A point near an ellipse, and one noisy measurement of its first coordinate.
data {
  real<lower=0> width;
  real measured;
}
parameters {
  real x;
  real y;
}
transformed parameters {
  real level = square(x / width) + square(y);
}
model {
  x ~ normal(0, 5);
  y ~ normal(0, 5);
  measured ~ normal(x, 2);
}
generated quantities {
  real repeated = normal_rng(x, 2);
}

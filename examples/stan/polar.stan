// Distributions for the polar coordinates of a point. The Jacobian should be -log(radius).
parameters {
  real<lower=0> x;
  real y;
}
transformed parameters {
  real radius = hypot(x, y);
  real angle = atan2(y, x);
}
model {
  radius ~ lognormal(0, 0.5);
  angle ~ normal(0, 0.3);
  target += log(radius);
}

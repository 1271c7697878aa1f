data {
  real<lower=0> scale;
}
parameters {
  real x;
  real y;
}
model {
  x ~ std_normal();
  y ~ std_normal();
  1 ~ normal(square(y) + 3 * square(x) * (square(x) - 1), scale);
}

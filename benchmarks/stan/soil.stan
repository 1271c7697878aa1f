data {
  int N;
  vector[N] days;
  vector[N] evolved;
}
parameters {
  real<lower=0> k1;
  real<lower=0, upper=k1> k2;
  real<lower=0, upper=1> a12;
  real<lower=0, upper=1> share;
  real<lower=0, upper=1> gamma;
  real<lower=0> carbon;
  real<lower=0> sigma;
}
model {
  real a21 = share * (1 - a12);
  real split = sqrt(square(k1 - k2) + 4 * a12 * a21 * k1 * k2);
  real fast = -(k1 + k2 + split) / 2;
  real weight = (-k1 * gamma * (1 - a21) - k2 * (1 - gamma) * (1 - a12) - fast) / split;
  k1 ~ std_normal();
  k2 ~ std_normal();
  carbon ~ lognormal(1, 2);
  sigma ~ std_normal();
  evolved ~ normal(carbon * (1 - weight * exp((fast + split) * days)
                             - (1 - weight) * exp(fast * days)), sigma);
}

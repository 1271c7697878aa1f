functions {
  vector growth(vector logs, vector rates) {
    return [rates[1] - rates[2] * exp(logs[2]), rates[4] * exp(logs[1]) - rates[3]]';
  }
}
data {
  int N;
  array[N] vector[2] log_pelts;
}
parameters {
  vector<lower=0>[4] rates;
  vector<lower=0>[2] initial;
  vector<lower=0>[2] sigma;
}
model {
  vector[2] logs = log(initial);
  rates ~ normal([1, 0.05, 1, 0.05]', [0.5, 0.05, 0.5, 0.05]');
  initial ~ lognormal(log(10), 1);
  sigma ~ lognormal(-1, 1);
  log_pelts[1] ~ normal(logs, sigma);
  for (year in 2 : N) {
    for (half in 1 : 2) {
      vector[2] a = growth(logs, rates);
      vector[2] b = growth(logs + 0.25 * a, rates);
      vector[2] c = growth(logs + 0.25 * b, rates);
      logs += (a + 2 * (b + c) + growth(logs + 0.5 * c, rates)) / 12;
    }
    log_pelts[year] ~ normal(logs, sigma);
  }
}

data {
  int N;
  array[N] vector[3] pulls;
}
parameters {
  array[N] unit_vector[3] u;
}
model {
  target += dot_product(pulls[1], u[1]);
  for (i in 2 : N) {
    target += dot_product(pulls[i] + 5 * u[i - 1], u[i]);
  }
}

data {
  int N, K;
  matrix[N, K] x;
  array[N] int y;
}
parameters {
  vector[K] b;
}
model {
  b ~ std_normal();
  y ~ bernoulli_logit_glm(x, 0, b);
}

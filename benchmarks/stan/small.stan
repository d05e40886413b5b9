// This ties with a loop.
data {
  int rows;
  vector[rows] y, sigma;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[rows] z;
}
model {
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5);
  z ~ std_normal();
  y ~ normal(mu + tau * z, sigma);
}

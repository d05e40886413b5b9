// A GLM for each item beats `bernoulli_logit` on rows, on the whole table and in a loop.
data {
  int items, people;
  array[items, people] int y;
}
parameters {
  real<lower=0> theta_scale;
  vector[people] theta;
  real<lower=0> a_scale;
  vector<lower=0>[items] a;
  real b_mean;
  real<lower=0> b_scale;
  vector[items] b;
}
model {
  theta_scale ~ cauchy(0, 2);
  theta ~ normal(0, theta_scale);
  a_scale ~ cauchy(0, 2);
  a ~ lognormal(0, a_scale);
  b_mean ~ normal(0, 5);
  b_scale ~ cauchy(0, 2);
  b ~ normal(b_mean, b_scale);
  matrix[people, 1] x = to_matrix(theta);
  for (i in 1:items) {
    y[i] ~ bernoulli_logit_glm(x, -a[i] * b[i], [a[i]]');
  }
}

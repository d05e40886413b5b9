// With two states, one probability is all that the forward algorithm must carry. That beats
// `log_sum_exp` of each state, and scaled probabilities as scalars or as a vector. It would overflow
// for a row that is far below both means. stanli has no `hmm_marginal`.
data {
  int rows;
  vector[rows] y;
}
parameters {
  real theta1_free;
  real theta2_free;
  positive_ordered[2] mu;
}
model {
  // These are the chances of moving to the first state, by PyMC's transform of a simplex.
  real from_first = inv_logit(2 * theta1_free);
  real from_second = inv_logit(2 * theta2_free);
  target += log(from_first * (1 - from_first) * from_second * (1 - from_second));
  mu ~ normal([3, 10]', 1);

  // Each row's density is taken relative to that under the second state.
  y ~ normal(mu[2], 1);
  vector[rows] excess = expm1((mu[1] - mu[2]) * (y - (mu[1] + mu[2]) / 2));
  vector[rows] relative;
  real in_first = 0.5;
  real gap = from_first - from_second;
  for (t in 1:rows) {
    relative[t] = 1 + in_first * excess[t];
    in_first = from_first - gap * (1 - in_first) / relative[t];
  }
  target += sum(log(relative));
}

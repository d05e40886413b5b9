// With one lgamma for each distinct count, this beats `neg_binomial_2_log` and its GLM function.
// One gather from a table of u + v is faster than two gathers.
data {
  int rows;
  matrix[rows, 2] x;
  array[rows] int fine, coarse;
  array[rows] int y;
}
transformed data {
  vector[rows] counts = to_vector(y);
  array[rows] int cell;
  for (i in 1:rows) {
    cell[i] = 100 * coarse[i] + fine[i] + 1;
  }
  int most = max(y);
  vector[most + 1] frequency = zeros_vector(most + 1);
  for (i in 1:rows) {
    frequency[y[i] + 1] += 1;
  }
}
parameters {
  real a;
  vector[2] b;
  real<lower=0> u_scale;
  vector[100] u;
  real<lower=0> v_scale;
  vector[10] v;
  real<lower=0> s;
}
model {
  a ~ std_normal();
  b ~ std_normal();
  u_scale ~ std_normal();
  u ~ normal(0, u_scale);
  v_scale ~ std_normal();
  v ~ normal(0, v_scale);
  vector[1000] by_cell = to_vector(rep_matrix(u, 10) + rep_matrix((a + v)', 100));
  s ~ gamma(2, 0.5);
  vector[rows] eta = x * b + by_cell[cell];
  target += dot_product(frequency, lgamma(linspaced_vector(most + 1, 0, most) + s));
  target += rows * (s * log(s) - lgamma(s));
  target += dot_product(counts, eta) - dot_product(counts + s, log(exp(eta) + s));
}

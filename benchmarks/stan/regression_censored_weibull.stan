// The hazard written out beats `weibull` with `weibull_lccdf`. One gather from a table of u + v is
// faster than two gathers.
data {
  int rows;
  matrix[rows, 2] x;
  array[rows] int fine, coarse;
  vector[rows] y;
}
transformed data {
  vector[rows] log_y = log(y);
  vector[rows] is_seen;
  for (i in 1:rows) {
    is_seen[i] = y[i] < 1;
  }
  real n_seen = sum(is_seen);
  array[rows] int cell;
  for (i in 1:rows) {
    cell[i] = 100 * coarse[i] + fine[i] + 1;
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
  s ~ lognormal(0, 0.5);
  vector[rows] log_hazard = s * (log_y - (x * b + by_cell[cell]));
  target += n_seen * log(s) + dot_product(is_seen, log_hazard) - sum(exp(log_hazard));
}

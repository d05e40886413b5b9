// The GLM function ties with `bernoulli_logit`, and beats a loop. One gather from a table of u + v
// is faster than two gathers.
data {
  int rows;
  matrix[rows, 2] x;
  array[rows] int fine, coarse;
  array[rows] int y;
}
transformed data {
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
}
model {
  a ~ std_normal();
  b ~ std_normal();
  u_scale ~ std_normal();
  u ~ normal(0, u_scale);
  v_scale ~ std_normal();
  v ~ normal(0, v_scale);
  vector[1000] by_cell = to_vector(rep_matrix(u, 10) + rep_matrix((a + v)', 100));
  y ~ bernoulli_logit_glm(x, by_cell[cell], b);
}

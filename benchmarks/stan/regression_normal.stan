// This ties with a plain `normal` and with a loop. One gather from a table of u + v is several times
// slower at 20,000 rows, though faster at 1e6.
data {
  int rows;
  matrix[rows, 2] x;
  array[rows] int fine, coarse;
  vector[rows] y;
}
transformed data {
  array[rows] int fine_index;
  array[rows] int coarse_index;
  for (i in 1:rows) {
    fine_index[i] = fine[i] + 1;
    coarse_index[i] = coarse[i] + 1;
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
  s ~ std_normal();
  y ~ normal_id_glm(x, u[fine_index] + (a + v)[coarse_index], b, s);
}

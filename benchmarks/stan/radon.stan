// This ties with a loop, and beats `normal_id_glm` and a matrix of covariates.
data {
  int rows, counties;
  array[rows] int county;
  vector[rows] floor_level, uranium, y;
}
transformed data {
  array[rows] int county_index;
  for (i in 1:rows) {
    county_index[i] = county[i] + 1;
  }
}
parameters {
  real a;
  vector[2] b;
  real<lower=0> scale;
  vector[counties] z;
  real<lower=0> sigma;
}
model {
  a ~ normal(0, 10);
  b ~ normal(0, 10);
  scale ~ std_normal();
  z ~ std_normal();
  sigma ~ std_normal();
  vector[counties] intercept = a + scale * z;
  y ~ normal(intercept[county_index] + b[1] * floor_level + b[2] * uranium, sigma);
}

// The GLM function beats `bernoulli_logit`, on vectors or in a loop.
data {
  int rows, n_age, n_edu, n_age_edu, n_state, n_region_full;
  array[rows] int age, edu, age_edu, state, region_full, y;
  vector[rows] black, female, v_prev_full;
}
transformed data {
  array[rows] int age_index;
  array[rows] int edu_index;
  array[rows] int age_edu_index;
  array[rows] int state_index;
  array[rows] int region_full_index;
  for (i in 1:rows) {
    age_index[i] = age[i] + 1;
    edu_index[i] = edu[i] + 1;
    age_edu_index[i] = age_edu[i] + 1;
    state_index[i] = state[i] + 1;
    region_full_index[i] = region_full[i] + 1;
  }
  matrix[rows, 5] x = [ones_row_vector(rows), black', female', (female .* black)', v_prev_full']';
}
parameters {
  vector[5] b;
  vector<lower=0>[5] scale;
  vector[n_age] z_age;
  vector[n_edu] z_edu;
  vector[n_age_edu] z_age_edu;
  vector[n_state] z_state;
  vector[n_region_full] z_region_full;
}
model {
  b ~ normal(0, 5);
  scale ~ std_normal();
  z_age ~ std_normal();
  z_edu ~ std_normal();
  z_age_edu ~ std_normal();
  z_state ~ std_normal();
  z_region_full ~ std_normal();
  vector[n_age] by_age = scale[1] * z_age;
  vector[n_edu] by_edu = scale[2] * z_edu;
  vector[n_age_edu] by_age_edu = scale[3] * z_age_edu;
  vector[n_state] by_state = scale[4] * z_state;
  vector[n_region_full] by_region_full = scale[5] * z_region_full;
  vector[rows] intercept = by_age[age_index] + by_edu[edu_index] + by_age_edu[age_edu_index]
    + by_state[state_index] + by_region_full[region_full_index];
  y ~ bernoulli_logit_glm(x, intercept, b);
}

// A plain sum of exponentials beats `log_sum_exp`, on vectors or in a loop. It would underflow for
// a row that is far from every component.
data {
  int rows;
  vector[rows] y;
}
parameters {
  vector[2] w_free;
  vector[3] mu;
  vector<lower=0>[3] sigma;
}
model {
  // This is PyMC's transform of a simplex, whose Jacobian is the product of the weights.
  vector[3] log_w = log_softmax(append_row(w_free, -sum(w_free)));
  target += sum(log_w);
  mu ~ normal([-3, 0, 3]', 1);
  sigma ~ std_normal();
  vector[3] height = log_w - log(sigma);
  vector[3] slope = inv(sqrt2() * sigma);
  vector[rows] term1 = height[1] - square((y - mu[1]) * slope[1]);
  vector[rows] term2 = height[2] - square((y - mu[2]) * slope[2]);
  vector[rows] term3 = height[3] - square((y - mu[3]) * slope[3]);
  target += sum(log(exp(term1) + exp(term2) + exp(term3)));
}

"""What a kernel is, the tensor Ops that hold one, and the function that compiles it."""

"""The dummy Ops that carry loops through a PyTensor graph, and the scalar graphs inside them."""

"""Transformations from one scalar graph to another. They know nothing of tensors or targets."""

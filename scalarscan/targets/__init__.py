"""The targets, each of which runs the same description of a kernel in its own way."""

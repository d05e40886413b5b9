"""The C++ of a kernel, and the arguments and grid of its launch. Nothing here needs a GPU."""

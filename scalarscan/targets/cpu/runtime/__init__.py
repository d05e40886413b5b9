"""Load a generated kernel into the process, and call it from a Numba function."""

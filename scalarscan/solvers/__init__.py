"""Solvers, written with the loops of the front end."""

"""Random programs, run on each target and in plain Python.

A program is the source of a function written with `ss` and `pt`. Executed with the real modules it
builds a graph, and with those of `reference` it computes one element. For a long run, see
``python -m tests.differential --help``.
"""

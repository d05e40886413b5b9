"""The linker of ``ss.mode("cuda")``, which keeps the arrays of a whole graph on the GPU."""

"""How the rows of a kernel along an axis are grouped, cut into blocks and stepped through."""

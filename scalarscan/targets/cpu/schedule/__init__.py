"""How the elements of a kernel pass through memory and among threads, a tile at a time."""

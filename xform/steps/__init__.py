"""Schedule steps, their interpreter, and `auto`."""

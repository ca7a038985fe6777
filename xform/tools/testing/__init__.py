"""`xform test`, and the pytest plugin."""

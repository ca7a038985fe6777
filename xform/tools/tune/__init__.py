"""`xform tune`."""

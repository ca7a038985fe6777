"""`xform report`."""

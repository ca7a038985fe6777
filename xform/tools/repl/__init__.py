"""`xform repl`."""

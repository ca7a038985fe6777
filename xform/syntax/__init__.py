"""Text to checked kernels, schedules and tests."""

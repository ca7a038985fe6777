"""Tensor kernels written as mathematics and reshaped by short schedules."""

"""Ways to run a program: NumPy, the simulator and the GPU."""

"""Launch plans as CUDA or HIP text."""

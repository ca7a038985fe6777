"""The intermediate forms: kernels, scheduled programs and the loop nest."""

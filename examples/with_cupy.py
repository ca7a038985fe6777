"""Calls the bundled causal attention on CuPy arrays: no copies, on the caller's stream. PyTorch's work the same way."""

import cupy

import xform

attention = xform.load("attention_causal").compile(backend="gpu")
q, k, v = (cupy.random.standard_normal((2, 8, 1024, 128), "float32").astype("float16") for _ in range(3))
out = cupy.empty_like(q)
cupy.cuda.get_current_stream().synchronize()

with cupy.cuda.Stream() as stream:
    attention(q, k, v, out=out)
    stream.synchronize()

# The first query sees only the first key.
cupy.testing.assert_allclose(out[:, :, 0], v[:, :, 0], rtol=2e-3, atol=2e-3)
print(attention)

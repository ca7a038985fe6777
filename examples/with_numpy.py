"""Calls the tutorial's matmul on NumPy arrays, and asks the simulator what it executed."""

from pathlib import Path

import numpy as np

import xform

matmul = xform.load(Path(__file__).with_name("matmul.xform")).compile(target="sm_80")
rng = np.random.default_rng(0)
a, b = (rng.standard_normal(shape).astype(np.float16) for shape in [(200, 328), (328, 264)])

c = matmul(a, b)
np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-3, atol=1e-2)

counts = matmul.counts(a, b)
print(f"{matmul.backend}: {counts['mma.sync']:,} mma.sync, {counts['global_read']:,} bytes read")

"""What the simulator costs, in CPU seconds from an empty cache."""

import os
import tempfile

import numpy as np

import xform

SCALE = """
kernel scale(X: f16[I, J]) -> (Y: f16[I, J]) {
  Y[i, j] = 2 * X[i, j] + 1
}
schedule rows for scale {
  tile Y i=8 j=128 on=blocks
}
"""


def cpu_seconds(function, *arguments) -> float:
    before = os.times()
    function(*arguments)
    return sum(os.times()[:4]) - sum(before[:4])


def main() -> None:
    workloads = {
        "pointwise": (xform.loads(SCALE), [(1024, 1024)]),
        "matmul": (xform.load("matmul"), [(512, 512)] * 2),
        "attention": (xform.load("attention"), [(1, 2, 512, 128)] * 3),
    }
    small = xform.loads(SCALE.replace("2 *", "3 *")).compile(target="sm_80", backend="sim")
    print(f"runtime and a first kernel: {cpu_seconds(small, np.zeros((1, 1), np.float16)):.1f}")
    for name, (script, shapes) in workloads.items():
        arrays = [np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in shapes]
        for target in ("sm_80", "sm_90", "gfx942"):
            kernel = script.compile(target=target, backend="sim")
            kernel.source(*arrays)
            first, again = cpu_seconds(kernel, *arrays), cpu_seconds(kernel, *arrays)
            print(f"{name} on {target}: compile {first - again:.2f}, run {again:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XFORM_CACHE"] = folder
        main()

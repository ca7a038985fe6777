"""Prints the instructions that NVRTC's main loop spends on each 4-bit weight, as Markdown. Needs no GPU."""

from itertools import product
from pathlib import Path

import xform
from xform.toolchain.assembly import KernelAssembly, assemble

SIZES = {"M": 16, "N": 14336, "K": 4096}
FORMATS = ("rounded", "zero_points", "gptq")


def assembled(kernel: str, target: str, dtype: str, sizes: dict[str, int] = SIZES) -> KernelAssembly:
    script = xform.load(Path(__file__).with_name("weight_formats.xform") if kernel in FORMATS else kernel)
    compiled = script.compile(kernel, target=target, backend="numpy").with_types({"T": dtype})
    (code,) = assemble(compiled.plan(sizes), compiled.source_for(sizes)).values()
    return code


def instructions_a_weight(code: KernelAssembly) -> float:
    """Of a whole step, with its copies or its waits for them."""
    multiplying = [loop for loop in code.loops if loop.kinds["matrix"]]
    step = min((loop for loop in multiplying if loop.opcodes["LDGSTS"] or loop.opcodes["SYNCS"]), key=len)
    if any(step.start < inner.start < step.start + len(step) for inner in multiplying):
        raise ValueError("the step has a loop of its own, so its length is not what it runs")
    # A thread has 8 of an instruction's weights, and 16 rows take two mma.sync.
    return len(step) / (8 * step.opcodes["HGMMA"] + 4 * step.opcodes["HMMA"])


def main() -> None:
    columns = list(product(("sm_90", "sm_80"), ("f16", "bf16")))
    print("| Kernel |" + "".join(f" {target}, {dtype} |" for target, dtype in columns) + "\n" + "|---" * 5 + "|")
    for kernel in ("matmul_int4", *FORMATS):
        counts = (instructions_a_weight(assembled(kernel, *column)) for column in columns)
        print(f"| {kernel} |" + "".join(f" {count:.2f} |" for count in counts))


if __name__ == "__main__":
    main()

"""`xform emit`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from xform.api import CompiledKernel
from xform.backends.assembly import KernelAssembly, assemble
from xform.backends.instructions import LETTERS, ORDERED
from xform.tools import findings
from xform.tools.selection import Options, select
from xform.tools.terminal import console
from xform.tools.writing import check_writable, write_text

ORDER_KEY = ", ".join(f"{LETTERS[kind]} {kind.replace('_', ' ')}" for kind in ORDERED)


def emit(file: str, options: Options, asm: bool, output: Path | None) -> None:
    selection = select(file, options)
    if output:
        check_writable(output, [selection.script.path])
    problem, assumed = selection.any_problem()
    text, warnings = emitted(selection.compiled, problem.sizes, asm)
    if output:
        write_text(output, text)
    else:
        print(text, end="")
    notes = [f"these sizes are assumed: {assumed}"] if assumed else []
    for line in [*findings.note_lines([*notes, *selection.compiled.plan(problem.sizes).notes]), *warnings]:
        console(stderr=True).print(line, style="yellow")


def emitted(compiled: CompiledKernel, sizes: Mapping[str, int], asm: bool) -> tuple[str, list[str]]:
    """The text, and warnings."""
    source = compiled.source_for(sizes)
    if not asm:
        return source, []
    kernels = assemble(compiled.plan(sizes), source).values()
    summary = [line for kernel in kernels for line in assembly_lines(kernel, compiled.hardware.vendor)]
    warnings = [f"warning: {warning}" for kernel in kernels for warning in kernel.warnings]
    listing = "\n\n".join(kernel.text for kernel in kernels)
    return listing + "\n\n" + "".join(f"// {line}\n" for line in summary), warnings


def assembly_lines(kernel: KernelAssembly, vendor: str) -> Iterator[str]:
    yield (
        f"{kernel.name}: {kernel.registers} registers, {kernel.spilled_bytes} bytes of spills,"
        f" {kernel.stack_bytes} bytes of stack, {kernel.shared_bytes} {'LDS' if vendor == 'amd' else 'shared'} bytes"
    )
    if loop := kernel.main_loop:
        kinds = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in loop.kinds.most_common())
        yield f"  main loop: {len(loop)} instructions: {kinds}"
        yield f"  order: {loop.order()}"
        yield f"  ({ORDER_KEY})"

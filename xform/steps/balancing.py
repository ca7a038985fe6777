"""Permutes an axis so that every block holds equal shares of the groups that a reshape makes along it."""

import math
from dataclasses import replace

from xform.errors import XformError
from xform.ir.form import Form
from xform.ir.index import Index
from xform.ir.program import Loop, Program, Reindex, Statement
from xform.ir.resolve import launch_of


def balanced(program: Program, host: Statement, reductions: list[Form], notes: list[str]) -> Program:
    """With the host's axes permuted for the largest of these reductions, where that is needed and possible."""
    form = launch_of(program, host).forms[host.name]
    for loop in (loop for loop in host.loops if loop.blocks):
        grouped = [(length, other) for other in reductions if (length := _group_length(other, loop.axis)) is not None]
        if not grouped:
            continue
        length, reduction = max(grouped, key=lambda pair: pair[0].value or 0)
        if loop.size % length == 0 or length % loop.size == 0:
            continue
        change = _permutation(form, loop, length)
        uneven = f"the tiles of {loop.name} cut unevenly through the groups of {length} that {reduction.name} reduces"
        if isinstance(change, Reindex):
            permuted = program.with_statements(replace(host, layout=(*host.layout, change)))
            try:
                launch_of(permuted, permuted.statements[host.name])
            except XformError:
                change = "another fused statement needs the axis in order"
            else:
                notes.append(f"{uneven}, so {loop.axis} is permuted to give blocks equal shares")
                program, host = permuted, permuted.statements[host.name]
                continue
        notes.append(f"{uneven}, and {loop.axis} cannot be permuted to even them out: {change}")
    return program


def _group_length(form: Form, name: str) -> Index | None:
    """R, if the result that a point belongs to is name // R."""
    for index in form.grouping.group if form.grouping and name in form.grouping.mixed else ():
        if index.atom is not None and index.atom.kind == "div" and index.atom.args[0].name == name:
            length: Index = index.atom.args[1]
            return length
    return None


def _permutation(form: Form, loop: Loop, length: Index) -> Reindex | str:
    """Element r of group u goes to ((r // g) * U + u) * g + r % g, where g = gcd(R, tile) and there are U groups."""
    axis = form.every_axis[loop.axis]
    if None in (axis.extent.value, length.value, loop.size.value):
        return "that needs its extent and the groups' as numbers in the kernel"
    share, groups = math.gcd(int(length), int(loop.size)), int(axis.extent) // int(length)
    if int(axis.extent) % int(length) or (groups * share) % int(loop.size):
        return f"{groups} groups in pieces of {share} do not fill tiles of {loop.size}"
    at = axis.var
    old = at // share % groups * length + at // (share * groups) * share + at % share
    new = (at % length // share * groups + at // length) * share + at % share
    return Reindex((axis.name,), (axis,), (old,), (new,))

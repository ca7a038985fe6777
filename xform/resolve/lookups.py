"""Reads of a small table at a code in memory, as the weights of NF4 and FP4 are decoded."""

from collections.abc import Sequence

from xform.ir.expr import Read
from xform.ir.index import Index

_LONGEST_TABLE = 256
_LONGEST_OF_MANY = 16  # where each row has its own table


def is_lookup(read: Read, shape: Sequence[Index]) -> bool:
    """`shape` is that of the tensor which it reads."""
    if not shape or not read.subscripts[-1].mentions_data or any(at.mentions_data for at in read.subscripts[:-1]):
        return False
    return shape[-1].interval[1] <= (_LONGEST_OF_MANY if shape[1:] else _LONGEST_TABLE) and bool(read.subscript_reads())

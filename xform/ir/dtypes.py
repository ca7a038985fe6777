"""Element types, one row each. Expressions name a type by its key in `DTYPES`."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    kind: str  # float, integer or bool
    bits: int
    arithmetic: str  # the type that a stored value widens to: f32, f64, i64 or bool
    numpy: str  # as NumPy, ml_dtypes and PyTorch spell it
    c: str  # how emitted code stores it
    tensor_map: int  # its CUtensorMapDataType
    precision: int = 0  # of a float: significant bits
    exponents: tuple[int, int] = (0, 0)  # of a float: the least and greatest of its normal numbers, as frexp gives them
    nan_steals: int = 0  # of a float: how many of the greatest exponent's numbers stand for NaN instead
    unsigned: bool = False  # of an integer

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def unit_roundoff(self) -> float:
        """The most that one rounding changes a float, relative to its size."""
        return 2.0**-self.precision

    @property
    def largest(self) -> float:
        """Of a float: its greatest finite value."""
        return math.ldexp(1 - (1 + self.nan_steals) * self.unit_roundoff, self.exponents[1])


# A 64-bit value with its place, as `ranking` compares them. NumPy holds its halves as a complex number's, which it
# orders in the same way. Zero bits are the least key everywhere.
WIDE_KEY = "key128"
TF32 = "tf32"  # an f32 whose last 13 bits the tensor cores drop
I10 = "i10"  # holds a byte less its zero point. No instruction takes it, but f16 holds it exactly


class _Types(dict[str, DType]):
    """It lists the types that a script can name, and also looks up those that only the compiler uses."""

    def __missing__(self, name: str) -> DType:
        if name == TF32:
            return DType(TF32, "float", 32, "f32", "float32", "float", 7, 11, (-125, 128))
        if name == I10:
            return DType(I10, "integer", 10, "i64", "int16", "short", 1)
        if name != WIDE_KEY:
            raise KeyError(name)
        return DType(WIDE_KEY, "key", 128, WIDE_KEY, "complex128", "xf_key", 0)


DTYPES = _Types(
    (dtype.name, dtype)
    for dtype in (
        DType("f16", "float", 16, "f32", "float16", "xf_u16", 6, 11, (-13, 16)),
        DType("bf16", "float", 16, "f32", "bfloat16", "xf_u16", 9, 8, (-125, 128)),
        DType("f32", "float", 32, "f32", "float32", "float", 7, 24, (-125, 128)),
        DType("f64", "float", 64, "f64", "float64", "double", 8, 53, (-1021, 1024)),
        DType("f8e4m3", "float", 8, "f32", "float8_e4m3fn", "xf_byte", 0, 4, (-5, 9), nan_steals=1),
        DType("f8e5m2", "float", 8, "f32", "float8_e5m2", "xf_byte", 0, 3, (-13, 16)),
        DType("i8", "integer", 8, "i64", "int8", "xf_byte", 0),
        DType("u8", "integer", 8, "i64", "uint8", "xf_byte", 0, unsigned=True),
        DType("i32", "integer", 32, "i64", "int32", "int", 3),
        DType("i64", "integer", 64, "i64", "int64", "xf_i64", 5),
        DType("bool", "bool", 8, "bool", "bool", "bool", 0),
    )
)
FLOATS = tuple(name for name, dtype in DTYPES.items() if dtype.kind == "float")
INTEGERS = tuple(name for name, dtype in DTYPES.items() if dtype.kind == "integer")
HALVES = tuple(name for name in FLOATS if DTYPES[name].bits == 16)
FP8 = tuple(name for name in FLOATS if DTYPES[name].bits == 8)
INT8 = tuple(name for name in INTEGERS if DTYPES[name].bits == 8)
WORD_BYTES = 4  # of a register, and the least that an asynchronous copy moves
PACKED = HALVES + FP8 + INT8  # several share a register


def widened(dtype: str) -> str:
    """The type in which arithmetic on a stored value is done."""
    return DTYPES[dtype].arithmetic


def integer_limits(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    count = 2 ** DTYPES[dtype].bits
    return (0, count - 1) if DTYPES[dtype].unsigned else (-count // 2, count // 2 - 1)

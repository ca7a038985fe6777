"""Two elements at once: bit fields and 8-bit values become a word of two 16-bit floats, and are scaled there.

Each function takes the expressions of two neighbouring elements. The results are those of f32 arithmetic and one
rounding, because a sum or product of two 16-bit floats rounds alike whether or not it passes through f32.
"""

from dataclasses import dataclass, replace

from xform.ir import index as ix
from xform.ir.dtypes import DTYPES, FP8, INT8
from xform.ir.expr import Cast, Const, Expr, IndexValue, Op
from xform.ir.index import Index
from xform.ir.precision import holds
from xform.lower.ir.thread import Call, Register, Symbol

_ONE = {"f16": 0x3C00, "bf16": 0x3F80}
_SIGN = 0x8000


@dataclass(frozen=True)
class _Field:
    """The integer ((word >> start) & (2 ** bits - 1) ^ flip) + offset."""

    word: Expr
    start: Index
    bits: int
    flip: int = 0
    offset: int = 0


def packed_pair(low: Expr, high: Expr, half: str) -> Expr | None:
    """The word of both values rounded to a 16-bit type, if they come from narrow data by steps that have such forms."""
    return _rounded(low, high, half) if _is_narrow(low) else None


def _is_narrow(value: Expr) -> bool:
    if isinstance(value, Call):
        return value.name in (f"xf_from_{dtype}" for dtype in FP8 + INT8)
    return _field(value) is not None or any(map(_is_narrow, value.children()))


def _rounded(low: Expr, high: Expr, half: str) -> Expr | None:
    match low, high:
        case Op("mul" | "add" | "sub" as name, (a, b), "f32"), Op(other, (c, d)) if name == other:
            return _arithmetic(name, _exact(a, c, half), _exact(b, d, half), half)
        case Op("where", (p, a, Const(0) as zero)), Op("where", (q, b, Const(0))) if zero.sign > 0:
            word = _rounded(a, b, half)
            return word and Call("xf_keep_halves", (word, p, q), dtype="u32")
    return _exact(low, high, half)


def _exact(low: Expr, high: Expr, half: str) -> Expr | None:
    match low, high:
        case Cast(a, to), Cast(b, _) if to == half:
            return _rounded(a, b, half)
        case Cast(a, "f32"), Cast(b, "f32") if a.dtype == "i64":
            return _integers(a, b, half)
        case Const(number), Const() if low == high and low.dtype == "f32" and holds(half, number):
            return Call(f"xf_pack_{half}", (low, high), dtype="u32")
        case Call(name, (Register(array, slot),)), Call() if name == f"xf_from_{half}" and low == high:
            return Call("xf_twice", (Symbol(array), slot), dtype="u32")
        case Call(name, (Expr() as a,)), Call(_, (Expr() as b,)) if name == f"xf_from_{half}":
            return two_halves(a, b)
        case Call(name, (Expr() as a,)), Call(_, (Expr() as b,)) if a.dtype in FP8 and name == f"xf_from_{a.dtype}":
            return _from_f16(Call(f"xf_{a.dtype}_to_f16x2", (_two_bytes(a, b),), dtype="u32"), half)
    return None


def _arithmetic(name: str, a: Expr | None, b: Expr | None, half: str) -> Expr | None:
    """Every target that has arithmetic on pairs has it as a fused multiply-add."""
    if a is None or b is None:
        return None
    operands = (a, b, _twice(_SIGN)) if name == "mul" else (b, _twice(_ONE[half] | _SIGN * (name == "sub")), a)
    return Call(f"xf_fma_{half}x2", operands, dtype="u32")


def _twice(bits: int) -> Index:
    return ix.const(bits * 0x10001)


def _from_f16(word: Expr, half: str) -> Expr:
    return word if half == "f16" else Call("xf_f16x2_to_bf16x2", (word,), dtype="u32")


def two_halves(low: Expr, high: Expr) -> Expr:
    """The word of two 16-bit elements. From two different words, shifts and masks would take three instructions."""
    if isinstance(low, Register) and isinstance(high, Register) and abs((high.slot - low.slot).value or 0) > 1:
        words = (Call("xf_word", (Symbol(each.array), each.slot // 2 * 2), (2,), "u32") for each in (low, high))
        first, second = low.slot % 2 * 2, high.slot % 2 * 2 + 4
        return Call("xf_pick", (*words, first, first + 1, second, second + 1), dtype="u32")
    return Call("pair", (low, high), dtype="u32")


def _two_bytes(low: Expr, high: Expr) -> Expr:
    if isinstance(low, Register) and high == replace(low, slot=low.slot + 1) and ix.divisible(low.slot, 2):
        return Call("xf_word", (Symbol(low.array), low.slot), (2,), "u32")
    return Call("xf_pick", (low, high, *map(ix.const, (0, 4, 0, 0))), dtype="u32")


def _integers(low: Expr, high: Expr, half: str) -> Expr | None:
    if fields := _alike(low, high):
        return _fields(*fields, half) if _largest(fields[0]) <= 2 ** DTYPES[half].precision else None
    match low, high:
        case Op("add" | "sub" as name, (p, q)), Op(other, (r, s)) if name == other:
            return _with_zero_point(name, (p, r), (q, s), half)
    return None


def _with_zero_point(name: str, codes: tuple[Expr, Expr], zeros: tuple[Expr, Expr], half: str) -> Expr | None:
    fields, points, exact = _alike(*codes), _alike(*zeros), 2 ** DTYPES[half].precision
    if not fields or not points:
        return None
    code, zero = fields[0], points[0]
    reach = max if name == "sub" and code.offset == zero.offset == 0 else sum
    if reach((_largest(code), _largest(zero))) > exact:
        return None
    zero_word = _fields(*points, half)
    if abs(code.offset) + _largest(zero) <= exact // 2 and (biased := _biased(*fields, half)):
        # Many pairs share a zero point, so it joins the addend that removes their bias.
        return _arithmetic("add", _arithmetic(name, biased[1], zero_word, half), biased[0], half)
    return _arithmetic(name, _fields(*fields, half), zero_word, half)


def _alike(low: Expr, high: Expr) -> tuple[_Field, _Field] | None:
    a, b = _field(low), _field(high)
    return (a, b) if a and b and (a.bits, a.flip, a.offset) == (b.bits, b.flip, b.offset) else None


def _largest(field: _Field) -> int:
    return max(abs(field.offset), abs(field.offset + 2**field.bits - 1))


def _fields(a: _Field, b: _Field, half: str) -> Expr | None:
    if biased := _biased(a, b, half):
        return _arithmetic("add", biased[1], biased[0], half)
    if half == "f16":
        return None
    if (a.bits, a.offset) == (8, -128) and all(ix.divisible(field.start, 8) for field in (a, b)):
        # bf16 has no room for a byte. A signed one is its low 7 bits over 128, less 128 or 256 as its sign bit says.
        x, y = (_flipped(replace(field, flip=field.flip ^ 0x80)) for field in (a, b))
        both = Call("xf_from_bits", (x, a.start, y, b.start), dtype="u32")
        low, sign = (Call("xf_and_or", (both, _twice(mask), _twice(0x4300)), dtype="u32") for mask in (0x7F, 0x80))
        return _arithmetic("sub", low, sign, half)
    word = _fields(a, b, "f16")
    return word and _from_f16(word, half)


def _flipped(field: _Field) -> Expr:
    """One instruction flips every field of a word."""
    flips = ix.const(sum(field.flip << at for at in range(0, 32, field.bits)))
    return Call("^", (field.word, flips), dtype="u32") if field.flip else field.word


def _biased(a: _Field, b: _Field, half: str) -> tuple[Expr, Expr] | None:
    """The fields as the fractions of two floats whose last place is worth 1, and what must be added to those."""
    places = DTYPES[half].precision - 1
    aligned = 8 % a.bits == 0 and all(ix.divisible(field.start, a.bits) for field in (a, b))
    if a.bits > min(places, 8) or abs(a.offset) > 2**places or (a.flip and not aligned):
        return None
    x, y = _flipped(a), _flipped(b)
    if half == "f16" and aligned and x == y:
        addend = Call("xf_byte_fields_addend", (a.start, b.start, ix.const(a.offset)), dtype="u32")
        return Call("xf_byte_fields", (x, a.start, b.start, ix.const(a.bits)), dtype="u32"), addend
    exponents, less = _twice(_ONE[half] + (places << places)), Const(float(a.offset - 2**places), "f32")
    both = Call("xf_from_bits", (x, a.start, y, b.start), dtype="u32")
    if x == y and b.start - a.start == 16:
        both = Call(">>", (x, a.start), dtype="u32")
    fractions = Call("xf_and_or", (both, _twice(2**a.bits - 1), exponents), dtype="u32")
    return fractions, Call(f"xf_pack_{half}", (less, less), dtype="u32")


def _field(value: Expr) -> _Field | None:
    match value:
        case Op("bit_and" | "mod" as name, (a, b), "i64") if (number := _constant(b)) is not None:
            size, found = number + (name == "bit_and"), _shifted(a)
            bits = size.bit_length() - 1
            if found and size > 1 and size == 1 << bits and ix.nonnegative(found[2] - found[1] - bits):
                return _Field(found[0], found[1], bits)
            return None
        case Op("bit_xor", (a, b)) if (number := _constant(b)) is not None and (field := _field(a)):
            fits = field.offset == 0 and 0 <= number < 2**field.bits
            return replace(field, flip=field.flip ^ number) if fits else None
        case Op("add" | "sub" as name, (a, b), "i64") if (number := _constant(b)) is not None and (field := _field(a)):
            return replace(field, offset=field.offset + (number if name == "add" else -number))
    if (found := _shifted(value)) is None or (bits := (found[2] - found[1]).value or 0) not in range(1, 9):
        return None
    top = found[3] << bits - 1
    return _Field(found[0], found[1], bits, top, -top)


def _shifted(value: Expr) -> tuple[Expr, Index, Index, bool] | None:
    """A stored integer that has lost some low bits: its word, its first bit and its end there, and if it is signed."""
    match value:
        case Cast(Register(dtype="i32") as word, "i64"):
            return word, ix.const(0), ix.const(32), True
        case Call("xf_from_i8" | "xf_from_u8" as name, (Register(array, slot),)):
            word = Call("xf_word", (Symbol(array), slot // 4 * 4), (4,), "u32")
            return word, slot % 4 * 8, slot % 4 * 8 + 8, name == "xf_from_i8"
        case Call("xf_from_i8" | "xf_from_u8" as name, (Call("xf_byte_at", (Expr() as word, Index() as start)),)):
            return word, start, start + 8, name == "xf_from_i8"
        case Op("shift_right" | "floordiv" as name, (a, b), "i64") if found := _shifted(a):
            count = _index(b) if name == "shift_right" else _logarithm(b)
            if count is not None and ix.nonnegative(count) and ix.nonnegative(found[2] - found[1] - count - 1):
                return found[0], found[1] + count, found[2], found[3]
    return None


def _index(value: Expr) -> Index | None:
    if isinstance(value, Const) and value.dtype == "i64":
        return ix.const(int(value.value))
    return value.index if isinstance(value, IndexValue) else None


def _constant(value: Expr) -> int | None:
    index = _index(value)
    return None if index is None else index.value


def _logarithm(value: Expr) -> Index | None:
    """In base 2, of a power of two such as 16 or 16 ** (k % 2)."""
    if isinstance(value, Op) and value.name == "pow":
        base, exponent = _logarithm(value.args[0]), _index(value.args[1])
        return None if base is None or exponent is None else base * exponent
    number = _constant(value) or 0
    return ix.const(number.bit_length() - 1) if number > 0 and number.bit_count() == 1 else None

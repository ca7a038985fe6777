"""Names, indices and expressions as C++."""

import math
import struct

from xform.ir.dtypes import DTYPES, INT8, PACKED, TF32, WIDE_KEY
from xform.ir.expr import ARITHMETIC, COMPARISONS, Cast, Const, Expr, IndexValue, Op, Scalar
from xform.ir.index import Atom, Index
from xform.ir.intervals import term_interval
from xform.lower.ir.thread import Call, Register, Symbol, Text, unrolled_part

# The thread program has a few types of its own, besides those of elements.
C_TYPES = {name: DTYPES[name].c for name in (*DTYPES, WIDE_KEY)} | {"u32": "xf_u32", "u64": "xf_u64", "tile": "xf_tile"}
_INFIX = {**{name: ARITHMETIC[name] for name in ("add", "sub", "mul", "div")}, **COMPARISONS, "and": "&&", "or": "||"}


def index_type(index: Index) -> str:
    return "i32" if _fits(max(map(abs, index.interval))) else "i64"


def _fits(magnitude: float) -> bool:
    return magnitude <= 2**31 - 1


def _can_overflow(index: Index) -> bool:
    """Whether some partial sum of its terms may pass 64 bits."""
    return index.atom is None and sum(max(map(abs, term_interval(*term))) for term in index.terms) >= 2**63


class Expressions:
    """Prints for one kernel. A user's name ends with an underscore, which no keyword, macro or wrapper does."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self.variable_types: dict[str, str] = {}

    def name(self, text: str, namespace: str = "symbol") -> str:
        if (namespace, text) not in self._names:
            ours = text.startswith("%") and text[1:].isidentifier() and text.isascii()
            stem = "".join(c if c.isascii() and c.isalnum() else "_" if c.isascii() else f"u{ord(c):x}" for c in text)
            stem = "_".join(filter(None, stem.split("_")))
            stem = stem if stem[:1].isalpha() else f"t{stem}"
            name, taken = stem if ours else f"{stem}_", set(self._names.values())
            number = 1
            while name in taken:
                number += 1
                name = f"{stem}{number}_"
            self._names[namespace, text] = name
        return self._names[namespace, text]

    def text(self, value: Expr | Index) -> str:
        """Without its outermost parentheses."""
        if isinstance(value, Index):
            return self._index(value)[0]
        match value:
            case IndexValue(index):
                return self._index(index)[0]
            case Op("ge", (IndexValue(guard), IndexValue(zero))) if zero == 0:
                return self._guard(guard)
            case Op(name, (a, b)) if name in COMPARISONS:
                return f"{self._operand(a, exact=False)} {_INFIX[name]} {self._operand(b, exact=False)}"
            case Op("and", (a, b)):
                return " && ".join(self.text(x) if _binds_tighter_than_and(x) else self._operand(x) for x in (a, b))
            case Op(name, (a, b)) if name in _INFIX:
                return f"{self._operand(a)} {_INFIX[name]} {self._operand(b)}"
            case Op("where", (condition, a, b)):
                return f"{self._operand(condition)} ? {self._operand(a)} : {self._operand(b)}"
            case Op("neg" | "not" as name, (a,)):
                return ("-" if name == "neg" else "!") + self._operand(a)
            case Call("+", (a, b)):
                return f"{self.text(a)} + {self.text(b)}"
            case Call("^" | ">>" as sign, (a, b)):
                return f"({self.text(a)} {sign} {self.text(b)})"
            case Call("pair", (low, high)):
                return f"(xf_u32){self.text(low)} | (xf_u32){self.text(high)} << 16"
        return self._primary(value)

    def _operand(self, value: Expr, exact: bool = True) -> str:
        """Safe inside any expression; if `exact`, of its arithmetic type too."""
        if isinstance(value, IndexValue):
            text, dtype = self._index(value.index)
            text = text if value.index.is_simple else f"({text})"
            return f"(xf_i64){text}" if exact and dtype != "i64" else text
        infix = isinstance(value, Op) and value.name in (*_INFIX, "where", "neg", "not")
        return f"({self.text(value)})" if infix else self._primary(value)

    def _primary(self, value: Expr) -> str:
        match value:
            case Const():
                return _literal(value)
            case Scalar(name):
                return self.name(name, "scalar")
            case Symbol(name):
                return self.name(name)
            case Text(text):
                return (
                    '"'
                    + "".join(
                        chr(b) if chr(b).isascii() and (chr(b).isalnum() or chr(b) in ":._ ") else f"\\{b:03o}"
                        for b in text.encode()
                    )
                    + '"'
                )
            case Register(array, slot):
                return f"{self.name(array)}[{self.text(slot)}]"
            case Cast(inner, to):
                return self._cast(inner, to)
            case Op(name, args):
                texts = [self._operand(arg) if isinstance(arg, IndexValue) else self.text(arg) for arg in args]
                return f"xf_{name}({', '.join(texts)})"
            case Call(name, args, template):
                parameters = ", ".join(C_TYPES.get(t, t) if isinstance(t, str) else str(t).lower() for t in template)
                return f"{name}{f'<{parameters}>' if template else ''}({', '.join(map(self.text, args))})"
        raise AssertionError(f"no text for {value!r}")

    def _cast(self, value: Expr, to: str) -> str:
        real = value.dtype in ("f32", "f64")
        if to == TF32:
            return f"xf_truncated_to_tf32({self.text(value)})"
        if to in INT8:
            return f"xf_from_{to}(xf_to_{to}({self.text(value) if real else '(xf_i64)' + self._operand(value)}))"
        if to in PACKED:
            return f"xf_from_{to}(xf_to_{to}({self.text(value) if real else '(double)' + self._operand(value)}))"
        if to == "bool":
            return f"({self._operand(value)} != 0)"
        if (to == "i32" and value.dtype != "bool") or (to == "i64" and real):
            return f"{'(xf_i64)' * (to == 'i32')}xf_to_{to}({self._operand(value)})"
        return f"({C_TYPES['i64' if to == 'i32' else to]}){self._operand(value, exact=to == 'i64')}"

    def _guard(self, guard: Index) -> str:
        """guard >= 0, with no negative terms; or a constant against one limit that a whole unrolled loop shares."""
        fixed = unrolled_part(guard)
        if fixed.names and fixed != guard and max(map(abs, guard.interval)) < 2**62:
            if all(factor < 0 for monomial, factor in fixed.terms if monomial):
                return f"{self.text(-fixed)} <= {self.text(guard - fixed)}"
            return f"{self.text(fixed - guard)} <= {self.text(fixed)}"
        rising = Index({monomial: factor for monomial, factor in guard.terms if factor > 0})
        falling = rising - guard
        if _can_overflow(rising) or _can_overflow(falling):
            return self._wide_guard(guard)
        if falling.constant > 0 and rising != 0:
            return f"{self.text(falling - 1)} < {self.text(rising)}"
        return f"{self.text(falling)} <= {self.text(rising)}"

    def _wide_guard(self, guard: Index) -> str:
        """An integer from data may have any value, so nothing is added to it."""
        for monomial, factor in guard.terms:
            lone = Index({monomial: 1})
            if abs(factor) == 1 and lone.atom is not None and not _can_overflow(rest := guard - lone * factor):
                low, high = (-rest, lone) if factor > 0 else (lone, rest)
                if not _can_overflow(low):
                    return f"{self.text(low)} <= {self.text(high)}"
        return f"0 <= {self._saturated(guard)[0]}"

    def _saturated(self, index: Index) -> tuple[str, str]:
        """As `_index`, but past 64 bits it is the nearest integer that they hold."""
        if not _can_overflow(index):
            return self._index(index)
        terms = [(factor, [self._atom(atom)[0] for atom in monomial]) for monomial, factor in index.terms]
        wrapped = " + ".join(" * ".join([f"{factor % 2**64}ull", *atoms]) for factor, atoms in terms)
        estimate = " + ".join(" * ".join([repr(float(factor)), *atoms]) for factor, atoms in terms)
        return f"xf_saturated_sum({wrapped}, {estimate})", "i64"

    def _index(self, index: Index) -> tuple[str, str]:
        """The text and its type: 64 bits wherever 32 are not proven to hold every partial result."""
        magnitudes = [max(map(abs, term_interval(monomial, factor))) for monomial, factor in index.terms]
        narrow = [term for term, magnitude in zip(index.terms, magnitudes, strict=True) if magnitude < 2**26]
        if _fits(sum(magnitudes)):
            return self._sum(list(index.terms), wide=False)
        # The small terms are added up in 32 bits first, but for constants, which a load or store holds itself.
        fixed = unrolled_part(index).terms
        narrow = [term for term in narrow if term not in fixed]
        narrow = narrow if 1 < len(narrow) <= 32 else []
        text, _ = self._sum([term for term in index.terms if term not in narrow], wide=True)
        return (f"{text} + ({self._sum(narrow, wide=False)[0]})" if narrow else text), "i64"

    def _sum(self, terms: list[tuple[tuple[Atom, ...], int]], wide: bool) -> tuple[str, str]:
        text, dtype = "", "i64" if wide else "i32"
        for monomial, factor in sorted(terms, key=lambda term: (term[1] < 0, not term[0])):
            factors = [self._atom(atom) for atom in monomial]
            if abs(factor) != 1 or not factors:
                factors.append((_integer(abs(factor)), "i32" if _fits(abs(factor)) else "i64"))
            product = " * ".join(part for part, _ in factors)
            if wide and factors[0][1] != "i64":
                product = f"(xf_i64){product}"
            dtype = "i64" if any(kind == "i64" for _, kind in factors) else dtype
            text += (" - " if factor < 0 else " + ") + product if text else "-" * (factor < 0) + product
        return text or "0", dtype

    def _atom(self, atom: Atom) -> tuple[str, str]:
        if atom.kind == "var":
            return self.name(atom.name, "variable"), self.variable_types[atom.name]
        if atom.kind == "data":
            return self._operand(atom.payload), "i64"
        (a, a_type), (b, b_type) = map(self._index if atom.kind == "mod" else self._saturated, atom.args)
        left, right = atom.args
        dtype = "i64" if "i64" in (a_type, b_type) else "i32"
        a, b = (text if index.is_simple or index.atom else f"({text})" for text, index in ((a, left), (b, right)))
        if atom.kind in ("div", "mod") and right.value and right.value & right.value - 1 == 0:
            shift = right.value.bit_length() - 1
            if shift < 31 or a_type == "i64":
                return f"({a} >> {shift})" if atom.kind == "div" else f"({a} & {_integer(right.value - 1)})", dtype
        if atom.kind in ("div", "mod") and left.interval[0] >= 0 and right.interval[0] >= 1:
            unsigned = "xf_u32" if dtype == "i32" else "xf_u64"
            return f"({C_TYPES[dtype]})(({unsigned}){a} {'/' if atom.kind == 'div' else '%'} {b})", dtype
        a, b = (text if kind == dtype else f"(xf_i64){text}" for text, kind in ((a, a_type), (b, b_type)))
        function = {"div": "xf_floordiv", "mod": "xf_mod", "min": "xf_minimum", "max": "xf_maximum"}[atom.kind]
        if dtype == "i64" and atom.kind in ("min", "max") and _fits(max(map(abs, atom.interval))):
            return f"(int){function}({a}, {b})", "i32"
        return f"{function}({a}, {b})", dtype


def _binds_tighter_than_and(value: Expr) -> bool:
    return isinstance(value, Op) and (value.name == "and" or value.name in COMPARISONS)


def _integer(value: int) -> str:
    wrapped = (value + 2**63) % 2**64 - 2**63
    if wrapped == -(2**63):
        return "(xf_i64)(1ULL << 63)"
    return str(wrapped) if _fits(abs(wrapped)) else f"(xf_i64){wrapped}LL"


def _literal(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype == "bool":
        return "true" if value else "false"
    if dtype == WIDE_KEY:
        return "xf_key()"  # the least
    if dtype == "i64":
        return f"(xf_i64){_integer(int(value))}"
    if dtype == "f32":
        value = math.copysign(math.inf, value) if abs(value) >= 2.0**128 - 2.0**103 else value
        value = struct.unpack("f", struct.pack("f", value))[0]
    if not math.isfinite(value):
        bits = struct.pack(">f" if dtype == "f32" else ">d", value).hex()
        return f"xf_bits_{dtype}(0x{bits}{'u' if dtype == 'f32' else 'ull'})"
    text = repr(float(value)) if dtype == "f64" else f"{repr(float(f'{value:.9g}'))}f"
    return f"({text})" if text.startswith("-") else text

"""Where a tile's elements lie: among threads and registers, or in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from xform.ir import index as ix
from xform.ir.index import Index


@dataclass(frozen=True)
class Digit:
    """One digit of a coordinate. A thread's value of it is `thread // place % size`; with no place, it has all."""

    size: int
    place: int | None = None


@dataclass(frozen=True)
class Spread:
    """How one axis is dealt out, least significant digit first. It may cover more than the axis's extent."""

    digits: tuple[Digit, ...] = ()

    @staticmethod
    def of(*digits: Digit) -> Spread:
        """In normal form, so that equal distributions compare equal."""
        merged: list[Digit] = []
        for digit in digits:
            if digit.size == 1:
                continue
            last = merged[-1] if merged else None
            if last and digit.place == (None if last.place is None else last.place * last.size):
                merged[-1] = Digit(last.size * digit.size, last.place)
            else:
                merged.append(digit)
        return Spread(tuple(merged))

    @property
    def extent(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    @property
    def registers(self) -> int:
        return math.prod(digit.size for digit in self.digits if digit.place is None)

    @property
    def run(self) -> int:
        """How many adjacent elements one thread holds."""
        return self.digits[0].size if self.digits and self.digits[0].place is None else 1

    def starts_with(self, *digits: Digit) -> bool:
        *exact, last = digits
        if len(self.digits) < len(digits) or list(self.digits[: len(exact)]) != exact:
            return False
        mine = self.digits[len(exact)]
        return mine.place == last.place and mine.size % last.size == 0

    def coordinate(self, thread: Index, register: Index) -> Index:
        """The element that a thread holds as its `register`-th along this axis."""
        terms, stride, below = [], 1, 1
        for digit in self.digits:
            terms.append((register // below if digit.place is None else thread // digit.place) % digit.size * stride)
            stride *= digit.size
            below *= digit.size if digit.place is None else 1
        return ix.total(terms)


Layout = Mapping[str, Spread]  # by axis; threads that no digit tells apart hold copies


def thread_digits(spreads: Iterable[Spread]) -> list[tuple[int, int]]:
    """(place, size) of the digits that threads own, in rising order."""
    return sorted((d.place, d.size) for spread in spreads for d in spread.digits if d.place is not None)


def first_holder(spreads: Iterable[Spread], thread: Index, threads: int) -> list[Index]:
    """Guards that are >= 0 for exactly one of the threads that hold the same elements."""
    guards, covered = [], 1
    for place, size in thread_digits(spreads):
        if place > covered:
            guards.append(-(thread // covered % (place // covered)))
        covered = place * size
    return guards + ([covered - 1 - thread] if covered < threads else [])


@dataclass(frozen=True)
class Fragment:
    """A tile in registers: a spread for each dimension, and the order of a thread's elements in its array."""

    spreads: tuple[Spread, ...]
    order: tuple[tuple[int, int], ...]  # (dimension, size) pieces of the slot number, least significant first

    @staticmethod
    def of(spreads: Sequence[Spread], leading: Sequence[tuple[int, int | None]] = ()) -> Fragment:
        """The leading pieces first (None takes all that is left), then the other dimensions from the last."""
        left = [spread.registers for spread in spreads]
        order: list[tuple[int, int]] = []
        for dimension, wanted in (*leading, *((d, None) for d in reversed(range(len(spreads))))):
            size = wanted or left[dimension]
            left[dimension] //= size
            if order and order[-1][0] == dimension:
                order[-1] = (dimension, order[-1][1] * size)
            elif size > 1:
                order.append((dimension, size))
        return Fragment(tuple(spreads), tuple(order))

    @property
    def registers(self) -> int:
        return math.prod(size for _, size in self.order)

    def slot(self, numbers: Sequence[Index]) -> Index:
        """The place in the array, from the register's number along each dimension."""
        terms, below, stride = [], [1] * len(numbers), 1
        for dimension, size in self.order:
            terms.append(numbers[dimension] // below[dimension] % size * stride)
            below[dimension] *= size
            stride *= size
        return ix.total(terms)

    def numbers(self, slot: Index) -> list[Index]:
        numbers, below, stride = [ix.const(0)] * len(self.spreads), [1] * len(self.spreads), 1
        for dimension, size in self.order:
            numbers[dimension] += slot // stride % size * below[dimension]
            below[dimension] *= size
            stride *= size
        return numbers


@dataclass(frozen=True)
class Swizzle:
    """A byte offset's `bits` bits from bit `source` up are XORed into those from bit `to` up."""

    bits: int
    to: int = 4
    source: int = 7
    then: Swizzle | None = None  # a further term

    @property
    def period(self) -> int:
        return max(1 << self.source + self.bits, self.then.period if self.then else 0)


@dataclass(frozen=True)
class SharedLayout:
    """A tile as panels side by side: each holds `panel` elements of the minor dimension for every row."""

    shape: tuple[int, ...]
    item_bytes: int
    minor: int
    panel: int
    swizzle: Swizzle | None = None
    slots: int = 1  # more than one adds a leading subscript

    @property
    def panels(self) -> int:
        return self.shape[self.minor] // self.panel if self.shape and self.panel else 1

    @property
    def rows(self) -> int:
        """The other dimensions, flattened, and padded so that every panel starts a period of the swizzle."""
        rows = math.prod(extent for d, extent in enumerate(self.shape) if d != self.minor)
        row_bytes = self.panel * self.item_bytes
        return _round_up(rows, self.alignment // math.gcd(self.alignment, row_bytes)) if self.panels > 1 else rows

    @property
    def alignment(self) -> int:
        return max(self.swizzle.period if self.swizzle else 0, 128)

    @property
    def slot_bytes(self) -> int:
        return _round_up(self.panels * self.rows * self.panel * self.item_bytes, self.alignment)

    @property
    def bytes(self) -> int:
        return self.slots * self.slot_bytes

    def offset(self, subscripts: Sequence[Index]) -> Index:
        """In elements, before the swizzle."""
        start = ix.const(0)
        if self.slots > 1:
            start, subscripts = subscripts[0] * (self.slot_bytes // self.item_bytes), subscripts[1:]
        row = ix.const(0)
        for dimension, (subscript, extent) in enumerate(zip(subscripts, self.shape, strict=True)):
            if dimension != self.minor:
                row = row * extent + subscript
        column = subscripts[self.minor] if self.shape else ix.const(0)
        if self.panels > 1:
            column = column // self.panel * (self.rows * self.panel) + column % self.panel
        return start + row * self.panel + column


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

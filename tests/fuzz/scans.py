"""Random kernels with scans, products and searches for places, under random schedules.

A place jumps when a rounding changes, so places are searched for only among small integers, and must then be exact.
"""

import math
import re
from dataclasses import replace

import numpy as np

from tests.fuzz import programs, updates
from tests.fuzz.kernels import EXTENTS, MOST_ELEMENTS, Extent, RandomKernel, Tensor, _axes, _group, _root
from xform.backends import reference
from xform.syntax import parse

NEW_FORMS = re.compile(r"\b(cumsum|scan|topk|argmax|argmin|prod)\(")
FUNCTIONS = ("{}", "{}", "silu({})", "log1p(abs({}))", "expm1(tanh({}))")
LONG = (130, 257, 512, 1000, 2049, 4100)
SPECIAL = (math.nan, math.inf, -math.inf, -0.0, -0.0)


class RandomScans(RandomKernel):
    """`exact` names the tensors that have one right value, and `special` the inputs that hold NaN and its like."""

    def __init__(self, rng):
        self.exact, self.special, self.places = set(), set(), set()
        super().__init__(rng)
        for name in self.exact:
            dtype = rng.choice(("i32", "i64")) if name in self.places else "f32"
            self.text = re.sub(rf"\b{name}: \w+", f"{name}: {dtype}", self.text)

    def anything(self):
        if self.rng.random() < 0.5:
            return super().anything()
        shape = [self.extent(LONG), *(self.extent(EXTENTS[:6]) for _ in range(self.rng.choice((0, 1, 1))))]
        self.grow(self.input(*self.shuffled(shape, 0.8)))

    def grow(self, source=None):
        rng = self.rng
        if self.special:
            return  # what NaN does to later statements is not this test's subject
        source = source or (self.made[-1] if rng.random() < 0.75 else rng.choice(self.made))
        if not source.shape or rng.random() < 0.35:
            return super().grow(source)
        if rng.random() < 0.3:
            return self.searched()
        makers = [self.summed, self.recurrent] * 2 + [self.multiplied, self.largest, self.nested, self.counted]
        rng.choice(makers)(self.use(source))

    def term(self, source):
        return self.rng.choice(FUNCTIONS).format(source.tamed(_axes(source)))

    def summed(self, source):
        axes = _axes(source)
        name = self.rng.choice(list(axes))
        value = f"cumsum({name}, {self.term(source)})"
        value = self.rng.choice((value, value, f"{value} - {source.tamed(axes)}", f"cumsum(i, tanh({value} / 9))"))
        longest = max(axes[name].value, axes["i"].value, 1)
        self.define({n: axes[n] for n in self.shuffled(axes)}, value, longest)

    def recurrent(self, source):
        rng, axes = self.rng, _axes(source)
        name, gate = rng.choice(list(axes)), self.operand(axes, self.some(axes))
        gate = rng.choice((f"sigmoid({gate} + 2)", f"tanh({gate})", "0.9", f"where({name} % 7 == 0, 0, 0.99)"))
        order, term = self.shuffled(axes), self.term(source)
        if gate.startswith("where"):  # a masked source is infinite, and what a gate of 0 makes of that is unspecified
            term = f"maximum(minimum({term}, 9), -9)"
        self.define({n: axes[n] for n in order}, f"scan({name}, {gate}, {term})", 8)

    def nested(self, source):
        """A scan inside a reduction or a softmax along the same axis, or of one."""
        axes, term = _axes(source), self.term(source)
        name = self.rng.choice(list(axes))
        running = f"(cumsum({name}, {term}) / ({name} + 1))"
        if self.rng.random() < 0.5:
            kind = self.rng.choice(("mean", "logsumexp", "variance"))
            self.define({n: extent for n, extent in axes.items() if n != name}, f"{kind}({name}, {running})")
        else:
            self.define(
                axes, self.rng.choice((f"softmax({name}, {running})", f"cumsum({name}, softmax({name}, {term}))"))
            )

    def multiplied(self, source):
        axes = _axes(source)
        names = self.some(axes)
        count = max(math.prod(axes[name].value for name in names), 1)
        value = f"prod({_group(names)}, 1 + tanh({self.term(source)}) / {count})"
        self.define({name: extent for name, extent in axes.items() if name not in names}, value)

    def largest(self, source, exact=False):
        """The values are continuous, so any source will do if the places go unused."""
        count = min(self.rng.choice((1, 2, 3, 8, 8, 20, 50, 64)), source.shape[-1].value)
        shape, number = (*source.shape[:-1], Extent(str(count), count)), len(self.made)
        top, place = Tensor(f"T{number}", shape, source.scale), Tensor(f"P{number}", shape, source.shape[-1].value + 1)
        self.lines.append(f"{top.name}, {place.name} = topk({source.name}, {count})")
        self.made += [place, top] if exact else [top]
        return top, place

    def integers(self, *shape):
        tensor = self.input(*shape, dtype=self.rng.choice((self.dtype, self.dtype, self.dtype, "i64", "bool")))
        self.integer_ranges[tensor.name] = (-3, 4) if (small := self.rng.random() < 0.5) else (-100, 100)
        return tensor if small else replace(tensor, scale=100)

    def counted(self, source):
        counts = self.integers(*source.shape)
        axes = _axes(counts)
        name, read = self.rng.choice(list(axes)), f"i64({counts.at(axes)})"
        value = self.rng.choice((f"cumsum({name}, {read})", f"scan({name}, {read} % 3 - 1, {read})"))
        total = self.use(self.define(axes, value))
        self.define(axes, f"{total.at(axes)} % 5 + ceil({read} / 4) % 2 + {source.tamed(axes)}", 2)

    def searched(self):
        rng = self.rng
        if rng.random() < 0.4:
            axes = {"m": self.extent(), "n": self.extent((*EXTENTS, 130, 257)), "k": self.extent()}
            left, right = (self.input(axes[name], axes["k"]) for name in "mn")
            self.integer_ranges |= dict.fromkeys((left.name, right.name), (-1, 2))
            value = f"sum(k, {left.name}[m, k] * {right.name}[n, k])"
            source = self.use(self.define({name: axes[name] for name in "mn"}, value, _root(axes["k"].value)))
            self.exact.add(source.name)
        else:
            rows = [self.extent(EXTENTS[:14]) for _ in range(rng.choice((0, 1, 1, 2)))]
            roomy = math.prod(extent.value for extent in rows) * LONG[-1] <= 4 * MOST_ELEMENTS
            source = self.integers(*rows, self.extent((*EXTENTS, *LONG * 3 * roomy)))
            if rng.random() < 0.5:
                self.special.add(source.name)
        if rng.random() < 0.5:
            top, place = self.largest(source, exact=True)
            self.exact.add(top.name)
            self.special |= {top.name} if source.name in self.special else set()
        else:
            axes = _axes(source)
            names = self.some(axes)
            value = f"{rng.choice(('argmax', 'argmin'))}({_group(names)}, {source.at(axes)})"
            place = self.define({n: e for n, e in axes.items() if n not in names}, value, source.elements)
        self.exact.add(place.name)
        self.places.add(place.name)


class Case(programs.Case):
    def arguments(self):
        arguments, rng = super().arguments(), np.random.default_rng(self.seed)
        for name in sorted(self.kernel.special & arguments.keys()):
            values = arguments[name]
            if values.dtype.kind in "fV":
                chosen = rng.random(values.shape) < rng.choice((0.002, 0.05, 0.9))
                values[chosen] = rng.choice(SPECIAL[rng.integers(3) :], chosen.sum())
        return arguments


def random_case(seed, target=None):
    def with_a_new_form(rng):
        while not NEW_FORMS.search((kernel := RandomScans(rng)).text):
            pass
        return kernel

    return programs.random_case(seed, target, with_a_new_form, Case)


class RandomScanUpdate(updates.RandomUpdate):
    """An update whose value scans down its rows or along them, or searches them."""

    def elementwise(self):
        value = self.source("X", "C", "c")
        other = value.replace(", c]", ", j]")
        forms = ("cumsum(c, {0}) / C", "cumsum(m, {0}) / 9", "scan(m, sigmoid({0}), {0})", "scan(c, 0.5, {0})")
        return self.rng.choice((*forms, "argmax(j, {1}) / C + {0}", "prod(j, 1 + {1} / (4 * C)) * {0}")).format(
            value, other
        )

    def product(self):
        return f"cumsum({self.rng.choice('mc')}, {super().product()}) / 9"

    def masked_attention(self):
        self.update()


def check(seed, backend):
    """One seed in five is an update."""
    if seed % 5 == 4:
        return updates.check(seed, backend, RandomScanUpdate)
    case = random_case(seed)
    try:
        results = programs.check(case, backend)
        arguments = case.arguments()
        expected = reference.evaluate(parse(case.kernel.text).kernels["f"], arguments, case.kernel.sizes)
        for name in case.kernel.exact & results.keys():
            np.testing.assert_array_equal(results[name], expected[name], f"output {name}")
            zeros = (expected[name] == 0) & (name in case.kernel.special)
            assert np.array_equal(np.signbit(results[name][zeros]), np.signbit(expected[name][zeros])), name
    except Exception as error:
        error.add_note(case.script)
        raise

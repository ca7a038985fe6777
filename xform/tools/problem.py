"""A kernel's arguments, and the answer that they should give."""

import copy
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xform.backends import reference
from xform.backends.numpy.values import NUMPY_TYPES, filled, rounded, type_name
from xform.errors import XformError, suggest
from xform.ir.dtypes import DTYPES, FLOATS, INT8, INTEGERS
from xform.ir.expr import Const, Reduce, op
from xform.ir.kernel import Definition, Kernel, Parameter, Tensor
from xform.runtime.arguments import checked_sizes, sort_arguments
from xform.runtime.type_choice import instance_for
from xform.syntax import bind_sizes, check_sizes
from xform.syntax.items import KernelTest
from xform.tools.integer_inputs import random_range
from xform.tools.npz import NpzFile
from xform.tools.update_inputs import steering_values

Arrays = dict[str, np.ndarray]
_RANDOM_AT_ONCE = 1 << 22
_NUDGES = 3


@dataclass(eq=False)
class Problem:
    """What a `test` item describes. Arrays are made when they are first asked for."""

    kernel: Kernel
    test: KernelTest
    folder: Path  # that the test's paths count from

    def __post_init__(self) -> None:
        self._sensitivities: dict[float, dict[str, float]] = {}
        self.kernel = self.kernel.with_types(self.test.types)
        if self.kernel.instances and self.test.inputs and not self.test.types:
            tensors = (p.name for p in self.kernel.parameters if p.kind == "tensor")
            self.kernel = instance_for(self.kernel, {name: type_name(self._file.header(name)[1]) for name in tensors})

    @cached_property
    def sizes(self) -> dict[str, int]:
        stored = [p for p in self.kernel.parameters if self._has(p) and p.name not in self.test.sizes]
        given = {p.name: self._stored_number(p) for p in stored if p.kind == "size"}
        shapes = {p.name: self._file.header(p.name)[0] for p in stored if p.kind == "tensor"}
        sizes = bind_sizes(self.kernel, shapes, given | self.test.sizes)
        check_sizes(self.kernel, sizes)
        return sizes

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """By name, in the order of the parameters."""
        values = {parameter.name: self._argument(at, parameter) for at, parameter in enumerate(self.kernel.parameters)}
        if (derivation := self.kernel.derivation) and not self.test.inputs:
            # Random values would not be what the forward kernel saves.
            for name, saved in reference.tensors(derivation.forward, derivation.saved, values, self.sizes).items():
                dtype = derivation.forward.tensor(name).dtype
                values[name] = rounded(saved, dtype).astype(NUMPY_TYPES[dtype])
        signature, _, scalars = sort_arguments(self.kernel, list(values.values()))
        checked_sizes(self.kernel, signature)
        return values | scalars

    @property
    def authority(self) -> str:
        """Where the expected outputs come from."""
        return self.test.expect or self.test.reference or "the unscheduled kernel in f64"

    @cached_property
    def expected(self) -> Arrays:
        if self.test.expect and self.test.reference:
            raise XformError("a test takes reference= or expect=, not both", self.test.position)
        if self.test.expect:
            return self._checked(self._expected_file(self.test.expect))
        return self._checked(self._called(self.test.reference)) if self.test.reference else self.unscheduled

    @cached_property
    def unscheduled(self) -> Arrays:
        return reference.evaluate(self.kernel, self.arguments, self.sizes)

    def results(self, run: Callable[..., Any]) -> Arrays:
        """What a kernel makes of the arguments, which stay as they are: its inout tensors, then its outputs."""
        arguments = self.arguments | {name: self.arguments[name].copy() for name in self.kernel.inouts}
        returned = run(*arguments.values())
        outputs = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
        results = arguments | dict(zip(self.kernel.outputs, outputs, strict=True))
        return {name: results[name] for name in self.kernel.results}

    def with_winners(self, observed: Arrays) -> "Problem":
        """Any value may win where `=` hits an element twice, so this one expects those that were observed."""
        other, chosen = copy.copy(self), reference.evaluate(self.kernel, self.arguments, self.sizes, observed)
        same = {name: np.isclose(x, self.unscheduled[name], 0, 0, equal_nan=True) for name, x in chosen.items()}
        other.expected = {name: np.where(same[name], self.expected[name], x) for name, x in chosen.items()}
        return other

    def sensitivity(self, unit: float) -> dict[str, float]:
        """How far each output's typical element moves when every input moves by up to `unit` of itself."""
        if unit not in self._sensitivities:
            rng, moves = np.random.default_rng(0), []
            floats = [p.name for p in self.kernel.parameters if p.kind == "tensor" and p.dtype in FLOATS]
            for _ in range(_NUDGES):
                wide = {name: self.arguments[name].astype(np.float64) for name in floats}
                nudged = {name: x * (1 + rng.uniform(-unit, unit, x.shape)) for name, x in wide.items()}
                kernel = replace(self.kernel, definitions=tuple(_nudged(d, rng) for d in self.kernel.definitions))
                moves.append(reference.evaluate(kernel, self.arguments | nudged, self.sizes))
            self._sensitivities[unit] = {
                name: _typical_distance([moved[name] for moved in moves], exact)
                for name, exact in self.unscheduled.items()
            }
        return self._sensitivities[unit]

    def shape(self, tensor: Tensor | Parameter) -> tuple[int, ...]:
        return tuple(extent.evaluate(self.sizes) for extent in tensor.shape)

    @cached_property
    def _stored(self) -> Mapping[str, np.ndarray]:
        return self._file if self.test.inputs else {}

    @cached_property
    def _file(self) -> NpzFile:
        assert self.test.inputs
        arrays = NpzFile(self.folder / self.test.inputs, self.test.position, self.kernel)
        tensors = [parameter.name for parameter in self.kernel.parameters if parameter.kind == "tensor"]
        self._require(self.test.inputs, arrays, tensors)
        return arrays

    def _require(self, file: str, arrays: NpzFile, names: list[str]) -> None:
        if missing := [name for name in names if name not in arrays]:
            raise XformError(
                f"{file} has no array called {', '.join(missing)}; it holds {', '.join(arrays) or 'nothing'}",
                self.test.position,
            )

    def _has(self, parameter: Parameter) -> bool:
        return parameter.name in self._stored

    def _stored_number(self, parameter: Parameter) -> Any:
        array = self._stored[parameter.name]
        if array.shape:
            raise XformError(f"{parameter.name} is one number, but {self.test.inputs} holds shape {array.shape}")
        return array.item()

    def _argument(self, place: int, parameter: Parameter) -> Any:
        if parameter.kind == "size":
            return self.sizes[parameter.name]
        if parameter.kind == "scalar" and parameter.name in self.test.scalars:
            return self.test.scalars[parameter.name]
        if self._has(parameter):
            return self._stored[parameter.name] if parameter.kind == "tensor" else self._stored_number(parameter)
        if self.test.inputs:
            raise XformError(
                f"the scalar {parameter.name} has no value: {self.test.inputs} lacks it, and none is given",
                self.test.position,
            )
        rng = np.random.default_rng([self.test.seed or 0, place])
        if parameter.kind == "scalar" and parameter.dtype in FLOATS:
            return rng.uniform(0.5, 1.5)  # positive, as an epsilon or a scale must be
        if parameter.kind == "tensor" and parameter.dtype in INTEGERS:
            steering = steering_values(self.kernel, parameter.name, self.sizes, rng)
            if steering is not None:
                return rounded(steering, parameter.dtype)
        array = _random(rng, self.kernel, parameter, self.shape(parameter))
        return array if parameter.kind == "tensor" else array.item()

    def _expected_file(self, file: str) -> list[Any]:
        arrays = NpzFile(self.folder / file, self.test.position, self.kernel)
        self._require(file, arrays, list(self.kernel.results))
        return [arrays[name] for name in self.kernel.results]

    def _called(self, written: str) -> list[Any]:
        file, _, name = written.rpartition(":")
        path = self.folder / file
        if not file or not name:
            raise XformError(f'a reference is written "file.py:function", not "{written}"', self.test.position)
        if not path.is_file():
            raise XformError(f"cannot read the reference {path}: no such file", self.test.position)
        values = [_widened(self.arguments[p.name], p) for p in self.kernel.parameters]
        with _importable(path.parent):
            names = self._guarded(path, lambda: runpy.run_path(str(path)))
            if not callable(names.get(name)):
                functions = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
                raise XformError(f"{file} has no function '{name}'; {suggest(name, functions)}", self.test.position)
            result = self._guarded(path, lambda: names[name](*values))
        several = isinstance(result, tuple) or (isinstance(result, list) and len(self.kernel.results) > 1)
        returned = list(result) if several else [] if result is None and self.kernel.inouts else [result]
        # Like the kernel, it may change its inout arguments rather than return them.
        changed = [value for value, p in zip(values, self.kernel.parameters, strict=True) if p.inout]
        return [*changed, *returned] if len(returned) == len(self.kernel.outputs) else returned

    def _guarded(self, path: Path, action: Callable[[], Any]) -> Any:
        """Runs the user's Python. What it prints stays out of our output."""
        try:
            with redirect_stdout(sys.stderr), np.errstate(all="ignore"):
                return action()
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            line = f" on line {frames[-1].lineno}" if frames else ""
            message = f"the reference {self.test.reference} raised {type(error).__name__}{line}: {error}"
            raise XformError(message, self.test.position) from None

    def _checked(self, values: list[Any]) -> Arrays:
        outputs, arrays = self.kernel.results, {}
        if len(values) != len(outputs):
            raise XformError(
                f"{self.kernel.name} gives {', '.join(outputs)}, but {self.authority} gives {len(values)} output(s)",
                self.test.position,
            )
        for name, value in zip(outputs, values, strict=True):
            try:
                arrays[name] = array = np.asarray(value)
            except (ValueError, TypeError, RuntimeError):
                array = np.asarray(None)
            if array.dtype.kind not in "biuf" and type_name(array.dtype) not in FLOATS:
                found = f"a value of type {type(value).__name__}"
                raise XformError(f"{self.authority} gives {found} for {name}, not real numbers", self.test.position)
            if array.shape != (shape := self.shape(self.kernel.tensor(name))):
                raise XformError(
                    f"{name} has shape {shape}, but {self.authority} gives {array.shape}", self.test.position
                )
        return arrays


def format_sizes(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={str(value).lower()}" for name, value in values.items())


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """A reference may import its neighbours. They are then forgotten, as another folder may use the same names."""
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            own, spec = folder / name.partition(".")[0], getattr(sys.modules[name], "__spec__", None)
            origin = Path(getattr(spec, "origin", None) or own)  # a folder with no __init__.py has none
            if origin == own.with_suffix(".py") or (own.is_dir() and origin.is_relative_to(own)):
                del sys.modules[name]


def _random(rng: np.random.Generator, kernel: Kernel, parameter: Parameter, shape: tuple[int, ...]) -> np.ndarray:
    array = filled(parameter.name, shape, parameter.dtype, 0)
    flat, limits = array.reshape(-1), None if parameter.dtype in FLOATS else random_range(kernel, parameter)
    for start in range(0, flat.size, _RANDOM_AT_ONCE):
        piece = flat[start : start + _RANDOM_AT_ONCE]
        if limits is None:
            piece[:] = rounded(rng.standard_normal(piece.size), parameter.dtype)
        else:
            piece[:] = rng.integers(*limits, size=piece.size, endpoint=True)
    return array


def _widened(value: Any, parameter: Parameter) -> Any:
    """A copy, so that a reference that works in place harms nothing."""
    wide = np.float64 if parameter.dtype in FLOATS else np.int64 if parameter.dtype in INT8 else None
    return np.array(value, wide) if parameter.kind == "tensor" else value


def _nudged(definition: Definition, rng: np.random.Generator) -> Definition:
    """A sum moves by a rounding of its own, since two that are equal for any input may still be added differently."""
    value = definition.value
    if not isinstance(value, Reduce) or value.name != "sum" or value.dtype not in FLOATS:
        return definition
    unit = DTYPES[value.dtype].unit_roundoff
    return replace(definition, value=op("mul", value, Const(1 + rng.uniform(-unit, unit), value.dtype)))


def _typical_distance(samples: list[np.ndarray], exact: np.ndarray) -> float:
    """The median, which the rare jumps of a discontinuous kernel leave alone."""
    with np.errstate(all="ignore"):
        distances = np.abs(np.array(samples, np.float64) - exact)
    finite = distances[np.isfinite(distances)]
    return float(np.median(finite)) if finite.size else 0.0

"""Checks of a call's arguments against a kernel's signature."""

import math
import numbers
import struct
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xform.backends.numpy.values import rounded
from xform.errors import XformError, suggest
from xform.ir.dtypes import DTYPES, FLOATS, FP8, INT8, integer_limits
from xform.ir.kernel import Kernel, Parameter
from xform.runtime.frameworks import Described, describe, framework_of
from xform.syntax import bind_sizes, check_sizes

Number = float | int | bool
_PACKED = {"f16": struct.Struct("<e"), "f32": struct.Struct("<f"), "f64": struct.Struct("<d")}


def in_order(kernel: Kernel, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
    """One value for each parameter."""
    if not named and len(positional) == len(kernel.parameters):
        return positional
    names = [parameter.name for parameter in kernel.parameters]
    call = f"{kernel.name}({', '.join(names)})"
    if len(positional) > len(names):
        raise XformError(f"{call} takes {len(names)} argument{'s' * (len(names) != 1)}, not {len(positional)}")
    values = dict(zip(names, positional, strict=False))
    for word, value in named.items():
        name = unicodedata.normalize("NFKC", word)  # as scripts and Python do with names
        if name not in names:
            raise XformError(f"{call} has no parameter '{word}'; {suggest(word, names)}")
        if name in values:
            raise XformError(f"{call} was given {name} twice")
        values[name] = value
    if missing := [name for name in names if name not in values]:
        raise XformError(f"{call} was not given {', '.join(missing)}")
    return [values[name] for name in names]


def sort_arguments(kernel: Kernel, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any], dict[str, Number]]:
    """What the call is specialised on (each tensor's description and each size), its arrays, and its scalars."""
    signature: list[Any] = []
    arrays, scalars = [], {}
    for parameter, value in zip(kernel.parameters, values):  # noqa: B905 (in_order has counted them)
        if parameter.kind == "tensor":
            framework = framework_of(type(value))  # type: ignore[arg-type]
            signature.append(
                framework.describe(value, parameter.name) if framework else describe(value, parameter.name)
            )
            arrays.append(value)
        elif parameter.kind == "size":
            signature.append(_integer(parameter, _plain(parameter, value), 0, 2**63 - 1))
        else:
            scalars[parameter.name] = scalar_value(parameter, value)
    return tuple(signature), arrays, scalars


def checked_sizes(kernel: Kernel, signature: Sequence[Any]) -> dict[str, int]:
    shapes, given = {}, {}
    for parameter, entry in zip((p for p in kernel.parameters if p.kind != "scalar"), signature, strict=True):
        if parameter.kind == "size":
            given[parameter.name] = entry
            continue
        _, dtype, shape, *_ = entry
        if dtype != parameter.dtype:
            declared = f"{parameter.name} is declared {parameter.dtype}[{', '.join(map(str, parameter.shape))}]"
            wanted, found = DTYPES[parameter.dtype].numpy, DTYPES[dtype].numpy if dtype in DTYPES else dtype
            raw = dtype in INT8 and parameter.dtype in FP8
            advice = f"if those bytes are its bits, .view them as {wanted}" if raw else f"convert it to {wanted}"
            raise XformError(f"{declared}, but the array's dtype is {found}; {advice}", parameter.position)
        shapes[parameter.name] = tuple(shape)
    sizes = bind_sizes(kernel, shapes, given)
    check_sizes(kernel, sizes)
    return sizes


def check_together(described: Mapping[str, Described]) -> None:
    """Arrays on a GPU must share one framework, whose stream orders the work."""
    places = {name: (array.owner, array.device) for name, array in described.items()}
    if any(device is not None for _, device in places.values()) and len(set(places.values())) > 1:
        listed = ", ".join(
            f"{name} is a {framework.name} array on {'the host' if device is None else f'GPU {device}'}"
            for name, (framework, device) in places.items()
        )
        raise XformError(f"the arrays must be all on the host, or all of one kind on one GPU: {listed}")


def scalar_value(parameter: Parameter, value: Any) -> Number:
    """A Python number, rounded to the parameter's type."""
    value = _plain(parameter, value)
    if parameter.dtype in FLOATS:
        return _float(parameter, value)
    if parameter.dtype == "bool":
        if not isinstance(value, bool):
            raise _wrong_scalar(parameter, "True or False", value)
        return value
    return _integer(parameter, value, *integer_limits(parameter.dtype))


def _plain(parameter: Parameter, value: Any) -> Any:
    """The number in a NumPy scalar or a 0-d array on the host."""
    if type(value) in (float, int, bool) or not framework_of(type(value)):  # type: ignore[arg-type]
        return value
    _, _, shape, device, *_ = describe(value, parameter.name)
    if shape:
        raise XformError(f"{parameter.name} is a scalar, not an array of shape {tuple(shape)}", parameter.position)
    if device is not None:
        message = f"{parameter.name} is a scalar, and reading it from the GPU would wait for the GPU; pass its .item()"
        raise XformError(message, parameter.position)
    return value.item()


def _integer(parameter: Parameter, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise _wrong_scalar(parameter, "an integer", value)
    if not least <= value <= most:
        raise _wrong_scalar(parameter, f"from {least} to {most}", value)
    return int(value)


def _float(parameter: Parameter, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise _wrong_scalar(parameter, "a real number", value)
    try:
        if packed := _PACKED.get(parameter.dtype):
            return packed.unpack(packed.pack(float(value)))[0]
        with np.errstate(all="ignore"):
            result = float(rounded(float(value), parameter.dtype))
        if math.isinf(result) == math.isinf(value):
            return result
    except OverflowError:
        pass
    raise _wrong_scalar(parameter, "within that type's range", value)


def _wrong_scalar(parameter: Parameter, wanted: str, value: Any) -> XformError:
    declared = "size" if parameter.kind == "size" else parameter.dtype
    if isinstance(value, int) and value.bit_length() > 128:
        shown = f"an integer of {value.bit_length()} bits"
    else:
        shown = repr(value) if isinstance(value, int | float) else f"a value of type {type(value).__name__}"
    return XformError(f"{parameter.name} is declared {declared} and must be {wanted}, not {shown}", parameter.position)

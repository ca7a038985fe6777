"""Derives and proves, with SymPy, how a running sum is repaired when the value that it is centred on moves."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from typing import Any

import platformdirs

from xform.ir.expr import Const, Expr, Op, Scalar, op
from xform.ir.program import Online

Formula = Any  # JSON: a number, a variable's name, or [operation, operand, ...]
_EXPONENTIAL = ["exp", ["sub", "x", "centre"]]
_SQUARE = ["mul", ["sub", "x", "centre"], ["sub", "x", "centre"]]
_REVISION = 1  # of `derive`


def online(weighted: bool, composites: set[str]) -> Online:
    scale = _expression(_remembered(_EXPONENTIAL, False)[0]) if composites & {"softmax", "logsumexp"} else None
    offset = None
    if "variance" in composites:
        same, added = _remembered(_SQUARE, True)
        assert same == 1
        offset = op("mul", Scalar("count", "f64"), _expression(added))
    return Online(weighted, scale, offset)


def derive(term: Formula, about_mean: bool) -> list[Formula]:
    """[scale, offset] such that the sum of term(x, current) is scale * (that of term(x, previous)) + count * offset.

    If the centre is the mean, the sum of x - previous is zero, so any multiple of that may be left over.
    """
    import sympy

    x, centre, previous, current = sympy.symbols("x centre previous current", real=True)
    written = _symbolic(term, {"x": x, "centre": centre})
    old, new = written.subs(centre, previous), written.subs(centre, current)
    scale, slope, offset = unknowns = sympy.symbols("scale slope offset")
    residue = new - scale * old - (slope * (x - previous) + offset if about_mean else 0)
    equations = [residue.diff(x, order).subs(x, previous) for order in range(3 if about_mean else 1)]
    for values in sympy.linsolve(equations, unknowns):
        solution = {name: 0 if value == name else value for name, value in zip(unknowns, values, strict=True)}
        if sympy.expand(residue.subs(solution)) == 0:
            return [_formula(sympy.powsimp(sympy.factor(solution[name]))) for name in (scale, offset)]
    raise ValueError(f"a sum of {written} cannot be repaired from the sum alone")


def _symbolic(formula: Formula, symbols: dict[str, Any]) -> Any:
    import sympy

    if not isinstance(formula, list):
        return symbols.get(formula, formula)
    operations = {"exp": sympy.exp, "add": sympy.Add, "mul": sympy.Mul, "sub": lambda a, b: a - b}
    return operations[formula[0]](*(_symbolic(operand, symbols) for operand in formula[1:]))


def _formula(value: Any) -> Formula:
    if value.is_Symbol or value.is_Integer:
        return str(value) if value.is_Symbol else int(value)
    if value.is_Pow:
        return ["mul", *[_formula(value.base)] * int(value.exp)]
    if value.is_Add and (negative := [term for term in value.args if term.could_extract_minus_sign()]):
        return ["sub", _formula(value - negative[0]), _formula(-negative[0])]
    return [value.func.__name__.lower(), *map(_formula, value.args)]


def _expression(formula: Formula) -> Expr:
    if not isinstance(formula, list):
        return Scalar(formula, "f64") if isinstance(formula, str) else Const(float(formula), "f64")
    name, *operands = formula[0], *map(_expression, formula[1:])
    return op(name, *operands) if len(operands) == 1 else reduce(lambda a, b: Op(name, (a, b), "f64"), operands)


def _remembered(term: Formula, about_mean: bool) -> list[Formula]:
    folder = Path(os.environ.get("XFORM_CACHE") or platformdirs.user_cache_path("xform")).expanduser()
    return _from_disk(folder / "repairs", json.dumps([_REVISION, term, about_mean]))


@cache
def _from_disk(folder: Path, question: str) -> list[Formula]:
    """Importing SymPy takes longer than all the rest of compiling, so its answers are kept, each with a checksum."""
    path = folder / f"{_digest(question)}.json"
    with suppress(OSError, ValueError, TypeError):
        checksum, answer = json.loads(path.read_bytes())
        if checksum == _digest(question + json.dumps(answer)):
            return list(answer)
    answer = derive(*json.loads(question)[1:])
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as workshop:
            draft = Path(workshop, path.name)
            draft.write_text(json.dumps([_digest(question + json.dumps(answer)), answer]))
            draft.replace(path)
    return answer


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]

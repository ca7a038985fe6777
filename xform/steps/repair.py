"""Derives and proves, with SymPy, how a running sum is repaired when the value that it is centred on moves.

Importing SymPy takes longer than all the rest of compiling, so its answers ship in repairs.json.
`python -m xform.steps.repair` writes that file, and a test derives them again.
"""

import json
from functools import cache, reduce
from pathlib import Path
from typing import Any

from xform.ir.expr import Const, Expr, Op, Scalar, op
from xform.ir.program import Online

Formula = Any  # JSON: a number, a variable's name, or [operation, operand, ...]
DERIVED = Path(__file__).with_name("repairs.json")
_TERMS: dict[str, tuple[Formula, bool]] = {  # what is summed, and whether its centre is the mean
    "exponential": (["exp", ["sub", "x", "centre"]], False),
    "square": (["mul", ["sub", "x", "centre"], ["sub", "x", "centre"]], True),
}


def online(weighted: bool, composites: set[str]) -> Online:
    scale = _expression(_derived()["exponential"][0]) if composites & {"softmax", "logsumexp"} else None
    offset = None
    if "variance" in composites:
        same, added = _derived()["square"]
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


def derivations() -> dict[str, list[Formula]]:
    return {name: derive(*question) for name, question in _TERMS.items()}


@cache
def _derived() -> dict[str, list[Formula]]:
    return dict(json.loads(DERIVED.read_text("utf-8")))


if __name__ == "__main__":
    DERIVED.write_text(json.dumps(derivations()) + "\n", "utf-8")

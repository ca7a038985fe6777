"""Contractions on the tensor cores."""

from dataclasses import replace

from xform.errors import suggest
from xform.ir.contraction import contraction, is_mask, without_term_scales
from xform.ir.dtypes import FP8, HALVES, TF32
from xform.ir.expand import form_of
from xform.ir.expr import Expr
from xform.ir.form import Form, Part
from xform.ir.nest import MatrixUse
from xform.ir.operands import exact_use, product_of, rounding_use
from xform.ir.precision import exact_halves
from xform.ir.program import Program
from xform.steps.declaration import Request, Setting, Step
from xform.steps.primitives.convert_to_online_attention import weighted
from xform.steps.values import FLAG, NAME, PAIR, Kind, word
from xform.syntax.items import Name, Value


def apply(request: Request) -> Program:
    _check_options(request)
    program, tensors = request.program, request.program.source.tensors
    # A part that is named gets this step's options even if its statement was named earlier.
    for name in sorted(request.operands, key=lambda name: ":" in name):
        statement = program.statements[name.partition(":")[0]]
        form, uses = form_of(replace(statement, matrix=())), dict(statement.matrix)
        parts = [part for part in form.parts if part.combine and name in (statement.name, part.label)]
        products = [part for part in parts if not isinstance(product_of(form, part, tensors), str)]
        main = next((part for part in parts if part.label == name), None)
        if not products:
            reason = product_of(form, main or parts[-1], tensors) if parts else "it has no sum"
            request.refuse(
                f"{name} is not a contraction that the tensor cores can run: {reason}{_choices(program)}", name
            )
        if main and main not in products:
            request.notes.append(
                f"only nested sums of {name} go to the tensor cores, and not its own: {product_of(form, main, tensors)}"
            )
        wanted = [part for part in products if part.label not in uses or part.label == name]
        if wanted and not (name == statement.name and name in uses):
            uses |= {part.label: _use(request, form, part, name) for part in wanted}
        elif request.options.keys() == {"warps"} and not any(use.warps for use in uses.values()):
            uses = {label: replace(use, warps=request.options["warps"]) for label, use in uses.items()}
        else:
            request.refuse(f"{name} is already tensorized", name)
        program = program.with_statements(replace(statement, matrix=tuple(uses.items())))
    return program


def _check_options(request: Request) -> None:
    target = request.target
    rows, columns = request.options.get("warps", (1, 1))
    if rows * columns * target.lanes > target.max_threads:
        most = target.max_threads // target.lanes
        request.refuse(
            f"warps=({rows}, {columns}) is {rows * columns} warps, but a block on {target.name} has at most {most}",
            "warps",
        )
    known = list(dict.fromkeys(row.name for row in target.matrix_instructions))
    if (name := request.options.get("instruction", known[0])) not in known:
        request.refuse(f"{target.name} has no instruction '{name}'; {suggest(name, known)}", "instruction")


def _use(request: Request, form: Form, part: Part, name: str) -> MatrixUse:
    tensors, options = request.program.source.tensors, request.options
    if "operands" in options and part.value.dtype == "f32":
        use = rounding_use(form, part, tensors, options["operands"])
        if use.dtype in FP8 and (scale := _scale_of_weights(request.program, form, part)):
            request.refuse(
                f"the softmax weights of {part.label} times {scale} would leave the range of {use.dtype}; use"
                " operands=bf16, or one scale for each 16 or more terms",
                name,
            )
    elif not (use := exact_use(form, part, tensors)):  # type: ignore[assignment]
        found = product_of(form, part, tensors)
        assert not isinstance(found, str)
        wide = next((factor for factor in (found.first, found.second) if not exact_halves(factor, tensors)), None)
        fault = f"{wide} is not exact in 16 bits" if wide else "its factors are of different 16-bit types"
        request.refuse(
            f"tensor cores would round a factor of {part.label}: {fault}; say so with operands=f16 or operands=bf16,"
            " or with tf32, f8e4m3 or f8e5m2",
            name,
        )
    return replace(
        use,
        warps=options.get("warps"),
        instruction=options.get("instruction"),
        promoted=options.get("promote", True),
        position=request.call.position,
    )


def _scale_of_weights(program: Program, form: Form, part: Part) -> Expr | None:
    """A factor for each term that would be rounded together with a softmax's weights."""
    statement, found = program.statements[form.name], contraction(form, part, scaled=True)
    is_weighted = statement.online.weighted if statement.online else weighted(program, statement)
    if not is_weighted or part.label != form.name or isinstance(found, str):
        return None
    return next((scale for _, scale in without_term_scales(form, found)[1] if not is_mask(scale)), None)


def _choices(program: Program) -> str:
    forms = {name: form_of(statement) for name, statement in program.statements.items() if not statement.matrix}
    names = [
        name
        for name, form in forms.items()
        if any(not isinstance(product_of(form, part, program.source.tensors), str) for part in form.parts)
    ]
    return f"; choices: {', '.join(names)}" if names else ""


def _type(*allowed: str) -> Kind:
    """One of these types, or a type parameter that stands for one."""
    plain = word(*allowed)

    def read(key: str, value: Value, program: Program) -> str:
        types = dict(program.kernel.types)
        return plain.read(
            key, types.get(value.text, value.dtype or value) if isinstance(value, Name) else value, program
        )

    return Kind(plain.shown, read, lambda program: [*allowed, *dict(program.kernel.types)])


STEP = Step(
    "tensorize",
    "Runs a contraction on the target's tensor cores, with the contractions nested in the same statement. Factors that "
    "do not change along the sum move out of it, and the others are grouped into two operands.",
    apply,
    "part",
    several=True,
    settings=(
        Setting(
            "warps",
            PAIR,
            "a warps split the first factor's free axes, and b the second's. "
            "Softmax weights are always the first factor. With (1, b) and few rows, the second factor takes "
            "the instruction's wide side. A second `tensorize` may give this option alone, if the first left it out.",
        ),
        Setting(
            "operands",
            _type(*HALVES, TF32, *FP8),
            "Rounds both factors to this type, which may be a type parameter. "
            "Needed unless both are exact in one 16-bit type, in fp8, or as 8-bit integers.",
        ),
        Setting(
            "instruction", NAME, "A row of the target's table of matrix instructions; by default the best that fits."
        ),
        Setting(
            "promote",
            FLAG,
            "`false` leaves a whole fp8 sum in Hopper's accumulator, which keeps 13 bits of fraction. By default "
            "at most 1,024 terms gather there before they are added in f32, which takes as many registers again.",
        ),
    ),
)

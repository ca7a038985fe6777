"""Random kernels with narrow types: bit operators against Python's own, and quantised products against f64."""

import random

import numpy as np

import xform
from tests.support.auto import TARGETS, Scheduled, kernel

_INTEGERS = {"A": ("i8", np.int8), "B": ("u8", np.uint8), "C": ("i32", np.int32)}
_FP8, _INT8, _HALVES = ("f8e4m3", "f8e5m2"), ("i8", "u8"), ("f16", "bf16")
# How a weight is stored: its tensor's type, the weights in one element, and the weight at {at} of element {word}.
_PACKINGS = (
    ("u8", 2, "({word} >> 4 * ({at}) & 15) - 8"),
    ("u8", 2, "{word} >> 4 - 4 * ({at}) & 15"),
    ("u8", 2, "where({at} == 0, {word} % 16, {word} // 16) - 8"),
    ("i8", 2, "(({word} >> 4 * ({at}) & 15) ^ 8) - 8"),
    ("u8", 4, "({word} >> 2 * ({at}) & 3) - 1"),
    ("i32", 8, "({word} >> 4 * ({at}) & 15) - 8"),
    ("i32", 4, "({word} >> 8 * ({at}) & 255) - 128"),
    ("i32", 16, "{word} >> 2 * ({at}) & 3"),
    ("i8", 1, "{word}"),
    ("u8", 1, "{word} - 128"),
    *((dtype, 1, "{word}") for dtype in _FP8),
)
_TILES = ((64, 64, (4, 1)), (128, 32, (8, 1)), (64, 64, (2, 2)), (32, 16, None))
_FLAT_TILES = ((16, 64, (1, 4)), (8, 128, (1, 8)), (16, 128, (1, 4)), (24, 64, (1, 1)))


def check(seed, backend):
    rng = random.Random(seed)
    if seed % 16 == 15:
        _quantiser(rng).check(backend)
    elif seed % 4:
        _product(rng).check(backend)
    else:
        _check_bits(rng, backend)


def _bits(rng, depth):
    """With few parentheses, so that precedence matters. It stays within 64 bits."""
    if not depth:
        return rng.choice(["A[i]", "B[i]", "C[i]", "~A[i]", "-B[i]", "~C[i]", str(rng.randrange(300)), "i"])
    text = f"{_bits(rng, depth - 1)} {rng.choice('&|^+-')} {_bits(rng, rng.randrange(depth))}"
    if rng.random() < 0.5:
        count = rng.choice([str(rng.randrange(8)), "(B[i] & 7)", "i % 4"])
        return f"({text} & 65535 {rng.choice(['<<', '>>'])} {count})" if depth > 2 else f"(({text}) >> {count})"
    return rng.choice([text, f"({text})", f"~({text})", f"(({text}) << {rng.randrange(5)})"])


def _check_bits(rng, backend):
    values, length = [f"{_bits(rng, 3)} ^ B[i]" for _ in range(4)], rng.choice([37, 256])
    inputs = ", ".join(f"{name}: {dtype}[N]" for name, (dtype, _) in _INTEGERS.items())
    outputs = ", ".join(f"Y{at}: i64[N]" for at in range(len(values)))
    text = kernel(f"({inputs}) -> ({outputs})", *(f"Y{at}[i] = {value}" for at, value in enumerate(values)))
    draw = np.random.default_rng(rng.randrange(1 << 32)).integers
    arrays = {name: draw(-(1 << 31), 1 << 31, length).astype(dtype) for name, (_, dtype) in _INTEGERS.items()}
    results = xform.loads(text).compile(target=rng.choice(TARGETS), backend=backend)(*arrays.values())
    lists = {name: array.tolist() for name, array in arrays.items()}
    for value, result in zip(values, results, strict=True):
        assert result.tolist() == [eval(value, lists | {"i": i}) for i in range(length)], value


def _product(rng):
    family, target = rng.choice(["fp8", "int8", "tf32", "weights", "weights"]), rng.choice([*TARGETS, "sm_90", "sm_80"])
    types = {"fp8": _FP8, "int8": _INT8, "tf32": ["f32"], "weights": _HALVES}[family]
    parameters, factors, lines, group = [], [], [], rng.choice([32, 64, 128])

    pick = rng.choice(["", "", "", "Pick[0]", "Pick[n]"])  # an expert for the whole product, or one for each column
    parameters += ["Pick: i32[N]"] * bool(pick)

    def read(name, dtype, side, extent="K", at="k"):
        order = -1 if rng.random() < 0.2 else 1
        shape, point = [side.upper(), extent][::order], [side, at][::order]
        if side == "n" and pick:
            shape, point = ["3", *shape], [pick, *point]
        parameters.append(f"{name}: {dtype}[{', '.join(shape)}]")
        return f"{name}[{', '.join(point)}]"

    def scale(name, side):
        dtype = rng.choice(["f32", "f32", half, half, "u8"])
        stored = read(name, dtype, side, f"K // {group}", f"k // {group}")
        return rng.choice(["2.0 ** ({} - 127)", "exp2({} - 127)"]).format(stored) if dtype == "u8" else stored

    half = rng.choice(_HALVES)
    bytes_too = family == "weights" and rng.random() < 0.15
    factors.append(read("A", "i8" if bytes_too else half if family == "weights" else rng.choice(types), "m"))
    scaled = family != "tf32" and rng.random() < 0.6
    if family == "weights":
        dtype, count, form = rng.choice(_PACKINGS)
        if count > 1 and rng.random() < 0.2:  # in blocks, as GGUF has them
            word = read("B", dtype, "n", f"K // 32, {32 // count}", f"k // 32, k % {32 // count}")
            weight = form.format(word=word, at=f"k % 32 // {32 // count}")
        else:
            word = read("B", dtype, "n", *([f"K // {count}", f"k // {count}"] if count > 1 else []))
            weight = form.format(word=word, at=f"k % {count}")
        if dtype not in _FP8 and bytes_too:
            weight = f"i8(({weight}) * {rng.choice([1, 3, 20])})"
        elif dtype not in _FP8 and rng.random() < 0.25:  # a code outside its table gives 0
            owners = [("", "")] * 2 + [("N, ", "n, "), ("K, ", "k, "), (f"N, K // {group}, ", f"n, k // {group}, ")]
            extents, owner = rng.choice(owners)
            parameters.append(f"Table: {half}[{extents}{rng.choice([4, 12, 16, 256])}]")
            weight = f"Table[{owner}{weight}]"
        elif scaled and rng.random() < 0.3:
            weight = f"({weight}) - ({read('Z', 'u8', 'n', f'K // {group}', f'k // {group}')} & 15)"
            weight = weight if dtype not in _FP8 else word
        rounded = scaled and rng.random() < 0.4
        lines.append(f"W[n, k < K] = {half}(({weight}) * {scale('Sb', 'n')})" if rounded else f"W[n, k < K] = {weight}")
        factors += ["W[n, k]", *([scale("Sb", "n")] if scaled and not rounded else [])]
    else:
        factors.append(read("B", rng.choice(types), "n"))
        factors += [scale(f"S{side}", side) for side in rng.choice(["m", "n", "mn"])] if scaled else []
    if family == "int8" and rng.random() < 0.4:
        parameters.append(f"Zero: {rng.choice(_INT8)}[M]")
        factors[0] = f"({factors[0]} - Zero[m])"
    if by_row := rng.random() < 0.3:
        parameters.append("R: f32[M]")
        factors.append("R[m]")
    rng.shuffle(factors)
    result = "i32" if family == "int8" and not (scaled or by_row) else rng.choice(["f32", "bf16"])
    text = kernel(
        f"({', '.join(parameters)}) -> (Y: {result}[M, N])", *lines, f"Y[m, n] = sum(k, {' * '.join(factors)})"
    )
    whole = scaled or family == "weights"
    terms = group * rng.choice([1, 3, 5, 9]) if whole else rng.choice([7, 48, 100, 272, 1040])
    sizes = f"M={rng.choice([1, 13, 16, 70, 130])} N={rng.choice([8, 50, 72, 136])} K={terms}"
    if family != "tf32" and rng.random() < 0.4:
        return Scheduled(text, sizes, target)
    return Scheduled(text, sizes, target, ["fuse W"] * len(lines) + _steps(rng, family, target), auto=False)


def _quantiser(rng):
    """Blocks of a matrix with a scale each, under tiles that may or may not hold whole blocks."""
    rows, columns, dtype = rng.choice([1, 1, 4, 16]), rng.choice([8, 32, 128]), rng.choice([*_FP8, "i8"])
    text = kernel(
        f"(X: {rng.choice(_HALVES)}[M, N]) -> (Y: {dtype}[M, N], S: f32[M // {rows}, N // {columns}])",
        f"S[i, j] = max((m < {rows}, n < {columns}), abs(X[{rows} * i + m, {columns} * j + n])) / 100",
        f"Y[m, n] = X[m, n] / S[m // {rows}, n // {columns}]",
    )
    sizes, target = f"M={rows * rng.choice([1, 3, 9])} N={columns * rng.choice([1, 3, 5])}", rng.choice(TARGETS)
    if rng.random() < 0.3:
        return Scheduled(text, sizes, target)
    outer, inner = rng.choice([32, 96, 128, 256]), rng.random() < 0.5
    steps = [f"tile Y m={rng.choice([2, 16, 24])} n={outer} on=blocks"]
    steps += [f"tile Y n={min(rng.choice([16, 64, 128]), outer)}"] * inner
    return Scheduled(text, sizes, target, [*steps, f"fuse S at=Y.n{'.2' * inner}"], auto=False)


def _steps(rng, family, target):
    rows, columns, warps = rng.choice(_TILES + _FLAT_TILES * (1 + 2 * (family == "weights")))
    options = f" warps={warps}" * bool(warps) + " operands=tf32" * (family == "tf32")
    steps = [f"tile Y m={rows} n={columns} on=blocks", f"tile Y k={rng.choice([32, 48, 64, 128])}"]
    steps += ["stage A B at=Y.k"] if (staged := rng.random() < 0.85) else []
    steps.append(f"tensorize Y{options}")
    if staged and rng.random() < 0.7:
        steps.append(f"pipeline Y.k depth={rng.choice([2, 3])}")
        steps += ["specialize-warps Y"] * (target == "sm_90" and rng.random() < 0.6)
    return steps + rng.choice([[], [], ["persist Y"], ["persist Y tiles=stream-k"]])

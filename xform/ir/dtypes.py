"""Element types. Storage types widen to one of four types for arithmetic."""

BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8, "i32": 4, "i64": 8, "bool": 1}
HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32", "f64")
INTEGERS = ("i32", "i64")
NUMPY_NAMES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i32": "int32",
    "i64": "int64",
    "bool": "bool",
}


def widened(dtype: str) -> str:
    """The type in which arithmetic on a stored value is done: f32, f64, i64 or bool."""
    return {"f16": "f32", "bf16": "f32", "i32": "i64"}.get(dtype, dtype)

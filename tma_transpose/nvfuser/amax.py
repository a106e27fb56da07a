"""Finds the one reduction that a tile kernel can do on its way: the largest absolute value."""

from tma_transpose.nvfuser.native import NVFUSER_DTYPES, TensorView, ir

VIEWS = ("LoadStoreOp", "BroadcastOp", "SqueezeOp", "ReshapeOp")
FLOATS = [int(NVFUSER_DTYPES[name].value) for name in ("float16", "bfloat16", "float32")]  # exact in a float32 cell


def measured_by(output: TensorView) -> TensorView | None:
    """The absolute values whose largest this output of one element is, after at most one cast."""
    largest = _source(output, "UnaryOp", "cast") or output
    if (measured := _source(largest, "ReductionOp", "max")) is None:
        return None
    sizes = measured
    while (wider := _source(sizes, "UnaryOp", "cast")) is not None:
        sizes = wider
    return None if _source(sizes, "UnaryOp", "abs") is None else measured


def _source(value: TensorView, name: str, label: str) -> TensorView | None:
    """The input of this operation, if `value` is a view of its result and both are among FLOATS."""
    while (expression := value.definition()) is not None and ir.op_name(expression) in VIEWS:
        value = expression.input(0)
    if expression is None or ir.op_name(expression) != name or ir.op_type(expression)[1] != label:
        return None
    return expression.input(0) if {ir.dtype(value), ir.dtype(expression.input(0))} <= {*FLOATS} else None

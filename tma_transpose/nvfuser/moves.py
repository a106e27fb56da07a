"""A fusion's operations that move elements, on one call's sizes."""

from collections.abc import Sequence
from math import prod

from tma_transpose.errors import InputMismatch, Unsupported
from tma_transpose.ir.expressions import Expressions, Value
from tma_transpose.ir.problem import dense_strides
from tma_transpose.ir.stages import reading, writing
from tma_transpose.nvfuser.graph import FusionOp

EMPTY = "a tensor is empty, so there is nothing to launch"


def moved(expressions: Expressions, op: FusionOp, sources: Sequence[Value], detail: Sequence[int]) -> Value:
    """`detail` has the values of the operation's formulas."""
    value, shape = sources[0], sources[0].shape
    if op.kind == "permute":
        return expressions.permute(value, detail)
    if op.kind == "pad":
        return _joined(expressions, op, [value], detail, expressions.cast(sources[1], op.dtype))
    if op.kind in ("slice", "cat"):
        return _joined(expressions, op, sources, detail)
    if op.kind == "broadcast":
        kept = iter(shape)
        wanted = tuple(1 if is_added else next(kept) for is_added in detail)
    elif op.kind == "squeeze":
        wanted = tuple(size for size, is_removed in zip(shape, detail, strict=True) if not is_removed)
    else:
        wanted = tuple(detail)
    if op.kind == "expand":
        if min(wanted) > 0 and all(size in (1, wider) for size, wider in zip(shape, wanted, strict=True)):
            return expressions.expand(value, wanted)
    elif prod(wanted) == prod(shape) and min(wanted, default=1) > 0:
        return Value(value.node, wanted)
    raise InputMismatch(f"a tensor of shape {shape} cannot {op.kind} to {wanted}")


def _joined(
    expressions: Expressions, op: FusionOp, parts: Sequence[Value], pads: Sequence[int], fill: Value | None = None
) -> Value:
    """Each part lies inside its pads, and a negative pad crops it."""
    rank = len(parts[0].shape)
    befores, afters = (
        [side[start : start + rank] for start in range(0, len(side), rank)] for side in (pads[::2], pads[1::2])
    )
    shape, *others = (
        tuple(map(sum, zip(part.shape, before, after, strict=True)))
        for part, before, after in zip(parts, befores, afters, strict=True)
    )
    if any(other != shape for other in others):
        raise InputMismatch(f"`cat` gets shapes that do not match: {', '.join(str(part.shape) for part in parts)}")
    if op.kind == "slice" and max(pads) > 0:
        raise InputMismatch(f"a slice reaches outside a tensor of shape {parts[0].shape}")
    if min(shape) < 1:
        raise Unsupported(EMPTY)
    whole, strides = None if fill is None else Value(fill.node, shape), dense_strides(shape)
    for part, before, after in zip(parts, befores, afters, strict=True):
        kept = tuple(
            size + min(first, 0) + min(last, 0) for size, first, last in zip(part.shape, before, after, strict=True)
        )
        if min(kept) < 1:
            raise Unsupported("a pad crops all of its tensor")
        own = dense_strides(part.shape)
        cropped = expressions.move(part, [reading(kept, own, _corner([-pad for pad in before], own))], kept)
        stages = reading(shape, strides), writing(kept, strides, _corner(before, strides))
        if kept == shape:
            whole = cropped
        elif whole is None:
            whole = expressions.move(cropped, stages, shape)
        else:
            whole = expressions.place(cropped, stages, whole)
    assert whole is not None
    return whole


def _corner(indices: Sequence[int], strides: Sequence[int]) -> int:
    return sum(max(index, 0) * stride for index, stride in zip(indices, strides, strict=True))

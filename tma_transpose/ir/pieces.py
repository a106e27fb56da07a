"""Stores a join of equal parts piece by piece.

Beneath a mask, a thread follows stages and computes every part for each element. Within one piece the masks are
constant and fall away, so its loads come to strides.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.problem import Problem
from tma_transpose.ir.stages import Chain, joined, reading
from tma_transpose.ir.symbols import gcd

MIN_ROW_BYTES = 32  # a sector
# A thread holds a vector of each operand, and each piece repeats the arithmetic after the join.
MOST_OPERANDS, MOST_STEPS = 32, 512

Store = tuple[Value, TensorInfo]


def problem_in_pieces(expressions: Expressions, stores: Sequence[Store], measured: Sequence[Value]) -> Problem | None:
    """None unless every result falls into as many pieces, which leave no mask. Each is an output with an offset.

    An amax has no pieces, and one loop has to cover it and them alike.
    """
    cut = [_pieces(expressions, *store) for store in stores]
    if measured or not cut[0] or any(len(pieces) != len(cut[0]) for pieces in cut):
        return None
    with contextlib.suppress(Unsupported):  # the pieces may share no axes
        problem = expressions.problem([store for pieces in cut for store, _ in pieces])
        is_modest = len(problem.operands) <= MOST_OPERANDS and len(problem.program.steps) <= MOST_STEPS
        if is_modest and problem.inputs and all(operand.role == "values" for operand in problem.inputs):
            places = ((position, offset) for position, pieces in enumerate(cut) for _, offset in pieces)
            outputs = (replace(o, position=p, offset=at) for o, (p, at) in zip(problem.outputs, places, strict=True))
            return replace(problem, operands=(*problem.inputs, *outputs))
    return None


def _pieces(expressions: Expressions, value: Value, tensor: TensorInfo) -> list[tuple[Store, int]]:
    """Each with the bytes from its tensor's start."""
    masks, pieces, itemsize = expressions.masks(value), [], ITEMSIZES[tensor.dtype]
    if not 0 < len(masks) < MOST_OPERANDS // 2 or not (cut := next(_cuts(masks[0], len(masks) + 1), None)):
        return []
    length, count = cut
    shape = prod(value.shape) // (length * count), length
    for place in range(count):
        stage = reading(shape, (length * count, 1), place * length)
        stored, *rest = joined([stage, reading(tensor.sizes, tensor.strides)]) or ()
        if rest or 0 < (offset := stored.start * itemsize) < MIN_ROW_BYTES:
            return []
        sizes, _, strides = zip(*stored.digits, strict=True)
        piece = TensorInfo(sizes, strides, tensor.dtype, gcd(tensor.alignment, offset))
        pieces.append(((expressions.move(value, [stage], shape), piece), offset))
    return pieces


def _cuts(mask: Chain, most: int) -> Iterator[tuple[int, int]]:
    """In the value's row-major order: how many neighbours a part has, and how many such parts would follow in turn."""
    first, second, *_ = mask
    periods = [first.reach.stop, *(digit.weight for digit in second.digits)]
    for period, (size, weight, _) in zip(periods, second.digits, strict=False):
        part = size * weight
        if part < period <= most * part and period % part == 0:
            for digit in first.digits:
                if 0 < digit.stride <= part and part % digit.stride == 0 and digit.size * digit.stride % period == 0:
                    yield digit.weight * (part // digit.stride), int(period // part)

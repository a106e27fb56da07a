"""The widest loads that a fill's threads can take of each input."""

from dataclasses import replace

from tma_transpose.ir.integers import round_up
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.ir.windows import Form, Window
from tma_transpose.planning.gpu import VECTOR_BYTES
from tma_transpose.planning.moves import Move, Pattern

SPACINGS = 2, 4
LEAST_LED_BYTES = 8  # narrower vectors do not repay the chunk that a lead adds to each row


def lead_of(problem: Problem, leader: Operand) -> int | None:
    """How far before a row its chunks must start to be the leader's own vectors, which a pad or a join has shifted.

    Its rows in shared memory then have gaps, which only a gather across them does not mind.
    """
    axis, most = leader.axes_inside_out[0], VECTOR_BYTES // leader.itemsize
    is_across = all(output.inner_axis not in (axis, None) for output in problem.outputs)
    if not (leader.window and is_across and len(leader.axes_inside_out) > 1) or axis == problem.changing_axis:
        return None
    lead = leader.window.address.start % most
    vector = fill_move(problem, leader, (axis, axis), most, lead).vector
    is_wider = vector > abs(problem.vector_of(leader, axis, most)) and vector * leader.itemsize >= LEAST_LED_BYTES
    return int(lead % vector) if is_wider else None


def fill_move(problem: Problem, operand: Operand, axes: tuple[int, int], unit: int, lead: int | None) -> Move:
    """The chunks along the second axis start `lead` before multiples of `unit`. With none, `unit` divides that axis."""
    axis, window = axes[1], operand.window
    if lead is None:
        return _spaced(problem, operand, axis, unit, Move.of(problem, operand, axes, (1, unit)))
    is_enclosed = window is not None and window.encloses(axis, problem.sizes[axis])
    if window is None or not (is_enclosed or operand.role == "mask"):
        return replace(Move.of(problem, operand, axes, (1, 1)), window=Pattern.of(operand))
    sizes = tuple(round_up(size, unit) if own == axis else size for own, size in enumerate(problem.sizes))
    move = Move.of(replace(problem, sizes=sizes), replace(operand, window=window.shifted(axis, -lead)), axes, (1, unit))
    return replace(move, is_enclosed=is_enclosed)


def _spaced(problem: Problem, operand: Operand, axis: int, unit: int, move: Move) -> Move:
    """A stepped slice takes whole vectors too, where other reads of its tensor show that all of those exist."""
    move, size = replace(move, window=Pattern.of(operand)), operand.itemsize
    skew = operand.offset % VECTOR_BYTES // size
    window = operand.window or Window((), (), Form(operand.strides, skew), skew + problem.span_of(operand), 0, 0)
    if (spacing := window.address.factors[axis]) not in SPACINGS or operand.role != "values" or window.table:
        return move
    reads = [o for o in problem.inputs if o.position == operand.position and not (o.window and o.window.table)]
    aligned = max(other.alignment for other in reads)
    vector, phase = (
        window.spaced_vector(axis, gcd(unit, max(aligned // (spacing * size), 1))),
        window.address.start % spacing,
    )
    start, end = (
        max(operand.offset - phase * size, 0),
        operand.offset + (round_up(window.span, vector * spacing) - skew) * size,
    )
    is_covered = (
        all(other.itemsize == size for other in reads)
        and any(other.offset <= start for other in reads)
        and any(other.offset + problem.span_of(other) * size >= end for other in reads)
    )
    return replace(move, vector=vector, spacing=int(spacing), phase=int(phase)) if vector > 1 and is_covered else move

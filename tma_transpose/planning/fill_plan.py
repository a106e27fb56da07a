"""Deals a run kernel's fill to threads."""

from dataclasses import replace
from math import prod

from tma_transpose.errors import InvalidParams
from tma_transpose.ir.integers import ceil_div, ceil_power_of_two, is_power_of_two, round_up
from tma_transpose.ir.parts import parts_of
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.division import division_of, fill_leader, masks_of
from tma_transpose.planning.fill import Fill
from tma_transpose.planning.fill_moves import fill_move, lead_of
from tma_transpose.planning.folding import Axes, folded, foldings, widest_folding
from tma_transpose.planning.gpu import VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Pattern
from tma_transpose.planning.run_kernel import RunKernel

MAX_SUB_TILE, MAX_ROWS = 128, 32  # elements; and the bits of a mask
ROWS_OF_START = 12  # a thread's start costs as much as so many single elements
USUAL_LENGTH = 4096  # stands for all those of an axis that changes
STEADY_CHANGES = 0.5  # in a sub-tile's rows, on average


def plan_fill(problem: Problem, rest: Problem, kernel: RunKernel, chunk: int, rows: int) -> Fill:
    """`rest` is what `gathered` gives. It takes fewer rows where no axis of the tile has room for so many."""
    if not is_power_of_two(chunk) or chunk > VECTOR_BYTES or chunk * min(rows, MAX_ROWS) > MAX_SUB_TILE:
        raise InvalidParams(
            f"elements_per_chunk={chunk} must be a power of two up to {VECTOR_BYTES}, and its product with "
            f"chunks_per_thread={rows} at most {MAX_SUB_TILE}. Lower one of them."
        )
    program, lead = division_of(problem).filling, lead_of(problem, fill_leader(problem))
    order, extents = kernel.loads[-1].order, kernel.loads[-1].extents
    ways = [order[:1], *(axes for axes in foldings(problem, lead) if _lie_end_to_end(problem, kernel, axes))]
    units = {axes: _unit(problem, kernel, axes, chunk, lead) for axes in ways}
    axes = widest_folding(problem, units)
    unit, order = units[axes], (order[0], *order[len(axes) :])
    first = 0 if lead is None else (lead - kernel.halo[order[0]]) % unit
    changed = dict.fromkeys(axes, 1) | {order[0]: prod(extents[axis] for axis in axes) + first}
    led = tuple(changed.get(axis, own) for axis, own in enumerate(extents))
    merged, results = folded(problem, axes), [o for o in folded(rest, axes).inputs if o.role == "filled"]
    inputs = {place: merged.operands[place] for place in program.loads}
    options = _row_options(merged, list(inputs.values()), order, led, chunk, min(rows, MAX_ROWS))
    axis, rows, step = max(options[lead is not None :])[2:]
    size, masks = _usual_size(merged, axis), masks_of(problem)
    changing = {n: o.window for n, o in inputs.items() if o.window and rows > 1 and o.window.tests_along(axis)}
    often = {n for n, w in changing.items() if w.changes_along(axis, size) * rows * step > STEADY_CHANGES * size}
    # A join's own bounds are crossed once at most, however short its parts are.
    parts = parts_of(program, masks, masks - {place for place in often if changing[place].choices})
    steady = tuple(n for n in changing if n not in often or any(n in part.masks for part in parts))
    amaxes = {place: operand for place, operand in enumerate(merged.operands) if operand.role == "amax"}
    moves = {n: fill_move(merged, operand, (axis, order[0]), unit, lead) for n, operand in (inputs | amaxes).items()}
    # The folded windows give the widths. The kernel follows the problem's own.
    moves |= {place: replace(moves[place], window=Pattern.of(problem.operands[place])) for place in inputs}
    moves |= {place: replace(moves[place], uncut=(rows, moves[place].uncut[1])) for place in steady}
    uncut = gcd(unit, *(moves[mask].uncut[1] for part in parts for mask in part.masks))
    vectors = tuple(gcd(uncut, replace(result, alignment=VECTOR_BYTES).widest_vector(order[0])) for result in results)
    tests = [(w.derived, w.bounds, w.table) for place in steady if (w := problem.operands[place].window)]
    watched = tuple(place for at, place in enumerate(steady) if tests[at] not in tests[:at])  # a mask has its part's
    columns = chunk, unit if lead is None else 1, first
    return Fill(program, parts, tuple(moves.items()), vectors, order, axes, led, *columns, axis, rows, step, watched)


def _lie_end_to_end(problem: Problem, kernel: RunKernel, axes: Axes) -> bool:
    """In shared memory."""
    steps = [prod(problem.sizes[axis] for axis in axes[:place]) for place in range(len(axes))]
    return all(kernel.tile[axis] == problem.sizes[axis] for axis in axes[:-1]) and all(
        load.skew_axis not in axes
        and [load.shared_strides[axis] for axis in axes] == [load.itemsize * n for n in steps]
        for load in kernel.loads
        if load.is_filled
    )


def _unit(problem: Problem, kernel: RunKernel, axes: Axes, chunk: int, lead: int | None) -> int:
    inside = prod(problem.sizes[axis] for axis in axes[:-1])
    size, extent, halo = (along[axes[-1]] * inside for along in (problem.sizes, kernel.tile, kernel.halo))
    is_cut = problem.is_cut(axes[-1], kernel.tile[axes[-1]])
    return gcd(chunk, *([extent] if is_cut else []), *([size, halo] if lead is None else []))


def _usual_size(problem: Problem, axis: int) -> int:
    return USUAL_LENGTH if axis == problem.changing_axis else problem.sizes[axis]


def _row_options(
    problem: Problem, inputs: list[Operand], order: tuple[int, ...], extents: tuple[int, ...], chunk: int, wanted: int
) -> list[tuple[float, int, int, int, int]]:
    """For each axis: its worth, its place, itself, and the rows' count and step. Bounds along it lower its worth."""
    counts = [ceil_div(extents[order[0]], chunk), *(extents[axis] for axis in order[1:])]
    options = []
    for place, axis in enumerate(order):
        lanes = min(ceil_power_of_two(ceil_div(WARP, prod(counts[:place]))), ceil_power_of_two(counts[place]))
        length = ceil_div(counts[place], lanes)
        rows, step = ceil_div(length, ceil_div(length, wanted)), lanes * (1 if place else chunk)
        size = _usual_size(problem, axis)
        changes = max((o.window.changes_along(axis, size) / size for o in inputs if o.window), default=0)
        used = counts[place] / round_up(counts[place], rows * lanes)
        worth = used * rows / (rows + ROWS_OF_START / chunk) / (1 + min(changes * rows * step, 1) + 0.1 * bool(changes))
        options.append((worth, place, axis, rows, step))
    return options

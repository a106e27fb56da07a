"""Divides a problem between a run kernel's fill and its gathers, and deals the fill to threads."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tma_transpose.errors import InvalidParams
from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import ceil_div, ceil_power_of_two, is_power_of_two, round_up
from tma_transpose.ir.parts import parts_of, pruned
from tma_transpose.ir.problem import Operand, Problem, Program, dense_strides
from tma_transpose.ir.symbols import gcd
from tma_transpose.ir.windows import Form, Window
from tma_transpose.planning.fill import Fill
from tma_transpose.planning.gpu import VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move, Pattern
from tma_transpose.planning.run_kernel import RunKernel

MAX_SUB_TILE, MAX_ROWS = 128, 32  # elements; and the bits of a mask
SPACINGS = 2, 4
ROWS_OF_START = 12  # a thread's start costs as much as so many single elements
USUAL_LENGTH = 4096  # stands for all those of an axis that changes
STEADY_CHANGES = 0.5  # in a sub-tile's rows, on average


class Division(NamedTuple):
    filling: Program
    gathering: Program  # its loads are the copied inputs, and then the fill's results
    copied: tuple[int, ...]


def needs_fill(problem: Problem) -> bool:
    return any(o.role == "amax" for o in problem.outputs) or len(_copiable(problem)) < len(problem.inputs)


def _copiable(problem: Problem) -> frozenset[int]:
    """Not the reads of a stencil, which would each take a buffer, and a gather, for nearly the same elements."""
    inputs = problem.inputs
    plain = [n for n, o in enumerate(inputs) if not o.window and (o.inner_axis is None or o.strides[o.inner_axis] == 1)]
    firsts = {inputs[place].position: inputs[place] for place in reversed(plain)}
    stencils = {o.position for o in map(inputs.__getitem__, plain) if _is_shifted(problem, o, firsts[o.position])}
    return frozenset(place for place in plain if inputs[place].position not in stencils)


def _is_shifted(problem: Problem, operand: Operand, other: Operand) -> bool:
    """By less than each axis's length, so that both have most of their elements in common."""
    if operand is other or operand.strides != other.strides or not any(operand.strides):
        return False
    rest = abs(operand.offset - other.offset) // operand.itemsize
    for axis in reversed(operand.axes_inside_out):
        steps = (2 * rest + operand.strides[axis] - 1) // (2 * operand.strides[axis])
        if 2 * steps > problem.sizes[axis]:
            return False
        rest = abs(rest - steps * operand.strides[axis])
    return rest == 0


def division_of(problem: Problem) -> Division:
    amaxes = sum(operand.role == "amax" for operand in problem.outputs)
    return _divided(problem.program, frozenset() if amaxes else _copiable(problem), masks_of(problem), amaxes)


def masks_of(problem: Problem) -> frozenset[int]:
    return frozenset(place for place, operand in enumerate(problem.operands) if operand.role == "mask")


@lru_cache(maxsize=256)
def _divided(program: Program, plain: frozenset[int], masks: frozenset[int], amaxes: int) -> Division:
    """The fill computes all that needs no copied input. A plain input is copied unless a mask chooses it."""
    steps, stored = program.steps, program.results[: len(program.results) - amaxes]
    loads = Program(steps, tuple(range(len(steps)))).loads_of_results
    chosen = (loads[n] for n, s in enumerate(steps) if s.op == "where" and masks & loads[s.sources[0]])
    copied = plain.difference(*chosen)
    is_gathered = [bool(own & copied) for own in loads]
    handed = {*stored, *(source for n, step in enumerate(steps) if is_gathered[n] for source in step.sources)}

    def narrowest(place: int) -> int:
        """Before any cast that widens it."""
        step = steps[place]
        is_wider = step.op == "cast" and ITEMSIZES[steps[step.sources[0]].dtype] < ITEMSIZES[step.dtype]
        return narrowest(step.sources[0]) if is_wider else place

    filled = sorted({narrowest(place) for place in handed if loads[place] and not is_gathered[place]})
    sources = [*(n for n, step in enumerate(steps) if step.op == "load" and step.detail in copied), *filled]
    gathering = pruned(steps, stored, {place: load for load, place in enumerate(sources)})
    return Division(
        pruned(steps, [*filled, *program.results[len(stored) :]]), _loads_first(gathering), tuple(sorted(copied))
    )


def _loads_first(program: Program) -> Program:
    """And in the order of their operands, in which a kernel passes them."""
    steps = program.steps
    order = sorted(range(len(steps)), key=lambda n: int(steps[n].detail) if steps[n].op == "load" else len(steps))
    places = {old: new for new, old in enumerate(order)}
    moved = (replace(steps[old], sources=tuple(places[source] for source in steps[old].sources)) for old in order)
    return Program(tuple(moved), tuple(places[result] for result in program.results))


def fill_leader(problem: Problem) -> Operand:
    """The largest of the fill's inputs, in the layout that has the most bytes."""
    inputs = [problem.operands[place] for place in division_of(problem).filling.loads]
    weights: dict[int | None, int] = {}
    for operand in (inputs := [o for o in inputs if o.role == "values" and any(o.strides)]):
        weights[operand.inner_axis] = weights.get(operand.inner_axis, 0) + problem.bytes_of(operand)
    heaviest = [operand for operand in inputs if weights[operand.inner_axis] == max(weights.values())]
    return max(heaviest, key=problem.bytes_of, default=problem.outputs[0])


def gathered(problem: Problem) -> Problem:
    """The problem that is left for the gathers. Each of the fill's results is a dense input in the leader's order."""
    if not needs_fill(problem):
        return problem
    filling, gathering, copied = division_of(problem)
    inputs, outputs = problem.inputs, [operand for operand in problem.outputs if operand.role != "amax"]
    order = dict.fromkeys(
        [*fill_leader(problem).axes_inside_out, *outputs[0].axes_inside_out, *range(len(problem.sizes))]
    )
    has_axis = [any(inputs[place].strides[axis] for place in filling.loads) for axis in range(len(problem.sizes))]
    # Rows of a length that changes are padded, so that all lengths lie alike in shared memory.
    pitches = (
        round_up(n, VECTOR_BYTES) if axis == problem.changing_axis else n for axis, n in enumerate(problem.sizes)
    )
    dense = dense_strides([n if has else 1 for n, has in zip(pitches, has_axis, strict=True)], [*order][::-1])
    strides = tuple(stride * has for stride, has in zip(dense, has_axis, strict=True))
    results = filling.results[: len(gathering.loads) - len(copied)]
    filled = (Operand(False, n, filling.steps[step].dtype, strides, role="filled") for n, step in enumerate(results))
    return replace(problem, operands=(*(inputs[place] for place in copied), *filled, *outputs), program=gathering)


def plan_fill(problem: Problem, rest: Problem, kernel: RunKernel, chunk: int, rows: int) -> Fill:
    """`rest` is what `gathered` gives. It takes fewer rows where no axis of the tile has room for so many."""
    if not is_power_of_two(chunk) or chunk > VECTOR_BYTES or chunk * min(rows, MAX_ROWS) > MAX_SUB_TILE:
        raise InvalidParams(
            f"elements_per_chunk={chunk} must be a power of two up to {VECTOR_BYTES}, and its product with "
            f"chunks_per_thread={rows} at most {MAX_SUB_TILE}. Lower one of them."
        )
    program, results = division_of(problem).filling, [operand for operand in rest.inputs if operand.role == "filled"]
    order, extents = kernel.loads[-1].order, kernel.loads[-1].extents
    unit = gcd(chunk, problem.sizes[order[0]], kernel.tile[order[0]], kernel.halo[order[0]])
    inputs = {place: problem.operands[place] for place in program.loads}
    axis, rows, step = _rows(problem, list(inputs.values()), order, extents, chunk, min(rows, MAX_ROWS))
    size, masks = _usual_size(problem, axis), masks_of(problem)
    changing = {n: o.window for n, o in inputs.items() if o.window and rows > 1 and o.window.tests_along(axis)}
    often = {n for n, w in changing.items() if w.changes_along(axis, size) * rows * step > STEADY_CHANGES * size}
    # A join's own bounds are crossed once at most, however short its parts are.
    parts = parts_of(program, masks, masks - {place for place in often if changing[place].derived})
    steady = tuple(n for n in changing if n not in often or any(n in part.masks for part in parts))
    amaxes = {place: operand for place, operand in enumerate(problem.operands) if operand.role == "amax"}
    moves = {n: fill_move(problem, operand, (axis, order[0]), unit) for n, operand in (inputs | amaxes).items()}
    moves |= {place: replace(moves[place], uncut=(rows, moves[place].uncut[1])) for place in steady}
    uncut = gcd(unit, *(moves[mask].uncut[1] for part in parts for mask in part.masks))
    vectors = tuple(gcd(uncut, result.widest_vector(order[0])) for result in results)
    tests = [(changing[place].derived, changing[place].bounds) for place in steady]
    watched = tuple(place for at, place in enumerate(steady) if tests[at] not in tests[:at])  # a mask has its part's
    return Fill(program, parts, tuple(moves.items()), vectors, order, extents, chunk, unit, axis, rows, step, watched)


def fill_move(problem: Problem, operand: Operand, axes: tuple[int, int], unit: int) -> Move:
    """A stepped slice takes whole vectors too, where other reads of its tensor show that the last one exists."""
    move = replace(Move.of(problem, operand, axes, (1, unit)), window=Pattern.of(operand))
    skew = operand.offset % VECTOR_BYTES // operand.itemsize
    window = operand.window or Window((), (), Form(operand.strides, skew), skew + problem.span_of(operand), 0, 0)
    reads = [other for other in problem.inputs if other.position == operand.position]
    if (spacing := window.address.factors[axes[1]]) not in SPACINGS or operand.role != "values":
        return move
    aligned = max(other.alignment for other in reads if other.window or not other.offset % other.alignment)
    vector = window.spaced_vector(axes[1], gcd(unit, max(aligned // (spacing * operand.itemsize), 1)))
    start = 0 if operand.window else operand.offset - skew * operand.itemsize
    end = start + round_up(window.span, vector * spacing) * operand.itemsize
    phase = window.address.start % spacing
    is_covered = (
        any(other.offset + problem.span_of(other) * other.itemsize >= end for other in reads)
        and any(other.offset <= max(operand.offset - phase * operand.itemsize, 0) for other in reads)
        and all(other.itemsize == operand.itemsize for other in reads)
    )
    return replace(move, vector=vector, spacing=int(spacing), phase=int(phase)) if vector > 1 and is_covered else move


def _usual_size(problem: Problem, axis: int) -> int:
    return USUAL_LENGTH if axis == problem.changing_axis else problem.sizes[axis]


def _rows(
    problem: Problem, inputs: list[Operand], order: tuple[int, ...], extents: tuple[int, ...], chunk: int, wanted: int
) -> tuple[int, int, int]:
    """Their axis, their count and their step. Along an axis that no bound has, they share a window's work."""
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
    return max(options)[2:]

"""Divides a problem between a run kernel's fill and its gathers, and deals the fill to threads."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tma_transpose.errors import InvalidParams
from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import ceil_div, is_power_of_two
from tma_transpose.ir.parts import parts_of, pruned
from tma_transpose.ir.problem import Operand, Problem, Program, dense_strides
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.fill import Fill
from tma_transpose.planning.gpu import VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move, Pattern

MAX_SUB_TILE = 128  # elements


class Division(NamedTuple):
    filling: Program
    gathering: Program  # its loads are the copied inputs, and then the fill's results
    copied: tuple[int, ...]


def needs_fill(problem: Problem) -> bool:
    return any(o.role == "amax" or not (o.is_output or _can_be_copied(o)) for o in problem.operands)


def _can_be_copied(operand: Operand) -> bool:
    return not operand.window and (operand.inner_axis is None or operand.strides[operand.inner_axis] == 1)


def division_of(problem: Problem) -> Division:
    amaxes = sum(operand.role == "amax" for operand in problem.outputs)
    plain = frozenset(n for n, operand in enumerate(problem.inputs) if _can_be_copied(operand) and not amaxes)
    return _divided(problem.program, plain, masks_of(problem), amaxes)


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
    dense = dense_strides(
        [size if has else 1 for size, has in zip(problem.sizes, has_axis, strict=True)], [*order][::-1]
    )
    strides = tuple(stride * has for stride, has in zip(dense, has_axis, strict=True))
    results = filling.results[: len(gathering.loads) - len(copied)]
    filled = (Operand(False, n, filling.steps[step].dtype, strides, role="filled") for n, step in enumerate(results))
    return replace(problem, operands=(*(inputs[place] for place in copied), *filled, *outputs), program=gathering)


def plan_fill(problem: Problem, tile: tuple[int, ...], halo: tuple[int, ...], chunk: int, rows: int) -> Fill:
    """It takes fewer rows where no axis of the tile has room for so many."""
    if not is_power_of_two(chunk) or chunk > VECTOR_BYTES or chunk * rows > MAX_SUB_TILE:
        raise InvalidParams(
            f"elements_per_chunk={chunk} must be a power of two up to {VECTOR_BYTES}, and its product with "
            f"chunks_per_thread={rows} at most {MAX_SUB_TILE}. Lower one of them."
        )
    program, results = division_of(problem).filling, [o for o in gathered(problem).inputs if o.role == "filled"]
    order = tuple(results[0].axes_inside_out)
    extents = tuple(tile[axis] + halo[axis] if axis in order else 1 for axis in range(len(tile)))
    unit = gcd(chunk, problem.sizes[order[0]], tile[order[0]], halo[order[0]])
    masks = masks_of(problem)
    parts = parts_of(program, masks, masks)
    row_axis, rows = _rows([problem.operands[place] for place in program.loads], order, extents, chunk, rows)
    moves = {
        place: replace(Move.of(problem, operand, (row_axis, order[0]), (1, unit)), window=Pattern.of(operand))
        for place, operand in enumerate(problem.operands)
        if place in program.loads or operand.role == "amax"
    }
    uncut = gcd(unit, *(moves[mask].uncut[1] for part in parts for mask in part.masks))
    vectors = tuple(gcd(uncut, result.widest_vector(order[0])) for result in results)
    return Fill(program, parts, tuple(moves.items()), vectors, order, extents, chunk, unit, row_axis, rows)


def _rows(
    inputs: list[Operand], order: tuple[int, ...], extents: tuple[int, ...], chunk: int, wanted: int
) -> tuple[int, int]:
    """Their axis and their count. Along an axis that no bound has, they share the work of finding a window."""

    def room(axis: int) -> int:
        """What leaves a warp its neighbours."""
        counts = [ceil_div(extents[order[0]], chunk), *(extents[other] for other in order[1:])]
        place = order.index(axis)
        return min(max(counts[place] * min(prod(counts[:place]), WARP) // WARP, 1), wanted)

    def merit(axis: int) -> tuple[bool, int, int]:
        tests = sum(operand.window.tests_along(axis) for operand in inputs if operand.window)
        return 2 * room(axis) > max(map(room, order)), -tests, room(axis)

    axis = max(reversed(order), key=merit)
    length = ceil_div(extents[axis], chunk if axis == order[0] else 1)
    return axis, ceil_div(length, ceil_div(length, room(axis)))

"""The sub-tiles that a fill's threads may take, and the work that each plan gives them."""

from collections.abc import Callable
from math import prod

from tma_transpose.heuristics.pace import instructions_of
from tma_transpose.ir.integers import ceil_div, floor_power_of_two, round_up
from tma_transpose.ir.parts import Part, parts_of
from tma_transpose.ir.problem import Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.division import division_of, fill_leader, masks_of
from tma_transpose.planning.fill import Fill
from tma_transpose.planning.fill_moves import fill_move, lead_of
from tma_transpose.planning.folding import Axes, folded, foldings, widest_folding
from tma_transpose.planning.gpu import LINE_BYTES, VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move
from tma_transpose.planning.params import TransposeParams

# What a thread loads at once. More takes registers, so that fewer blocks are resident: up to 10 points on an H200.
USUAL_REGISTERS, MOST_REGISTERS, MOST_ELEMENTS = 16, 64, 64
LEAST_ELEMENTS, LEAST_BYTES = 16, 64  # with less of both, a thread's start outweighs its work
ELEMENT_CHUNK = 4  # neighbours that share their row's tests and address, though each is loaded alone
# A join is offered a narrow chunk too, where that share of its bytes would take so many accesses for each chunk.
NARROW_CHUNK, NARROW_SHARE, MANY_ACCESSES = 2, 1 / 4, 4
# Instructions, roughly: to find a sub-tile, a window, and each of its tests; for a row's address; and for an access.
START, WINDOW, TEST, ROW, ACCESS = 50, 8, 3, 1.5, 2


def sub_tiles(problem: Problem, params: TransposeParams) -> list[tuple[int, int]]:
    """Each as its chunk and its rows."""
    leader = fill_leader(problem)
    alone, most = (leader.axes_inside_out[0],), VECTOR_BYTES // leader.itemsize
    best = widest_folding(problem, dict.fromkeys([alone, *foldings(problem, lead_of(problem, leader))], most))
    ways = dict.fromkeys([alone, best])  # not every tile's layout can be folded
    return [*dict.fromkeys(one for axes in ways for one in _sub_tiles(problem, params, axes))]


def _sub_tiles(problem: Problem, params: TransposeParams, axes: Axes) -> list[tuple[int, int]]:
    leader, masks, axis = fill_leader(problem), masks_of(problem), axes[0]
    parts, lead = parts_of(division_of(problem).filling, masks, masks), lead_of(problem, leader)
    loads = [[n for n in part.program.loads if n not in masks] for part in parts]
    leading, merged = problem.operands.index(leader), folded(problem, axes)

    def move(place: int, chunk: int) -> Move:
        unit = gcd(chunk, merged.sizes[axis]) if lead is None else chunk
        return fill_move(merged, merged.operands[place], (axis, axis), unit, lead)

    def rows(chunk: int) -> int:
        registers = [sum(_registers(move(place, chunk), chunk) for place in own) or 1 for own in loads]
        leaders = (count for count, own in zip(registers, loads, strict=True) if leading in own)
        loaded, usual = max(registers), USUAL_REGISTERS * (1 if chunk <= widest else 2) // max(leaders, default=1)
        least = min(LEAST_ELEMENTS, LEAST_BYTES // leader.itemsize) // chunk
        return floor_power_of_two(max(min(max(usual, least), MOST_REGISTERS // loaded, MOST_ELEMENTS // chunk), 1))

    widest = move(leading, VECTOR_BYTES // leader.itemsize).vector
    chunks = [widest, *[ELEMENT_CHUNK] * (widest < ELEMENT_CHUNK)]
    if axis == problem.changing_axis and widest * leader.itemsize < VECTOR_BYTES:
        chunks = [widest := 1]  # serves every length
    chunks = [params.elements_per_chunk] if params.elements_per_chunk else chunks
    found = [(chunk, params.chunks_per_thread or rows(chunk)) for chunk in chunks]
    if not params.elements_per_chunk and _has_narrow_parts(problem, loads, move, widest):
        found.append((NARROW_CHUNK, params.chunks_per_thread or LEAST_ELEMENTS // NARROW_CHUNK))
    return found


def _has_narrow_parts(problem: Problem, loads: list[list[int]], move: Callable[[int, int], Move], chunk: int) -> bool:
    """Of a join. Their lanes would load elements a whole chunk apart, and so visit each cache line many times."""
    sizes = {place: problem.bytes_of(problem.operands[place]) for own in loads for place in own}
    narrow = (size for place, size in sizes.items() if _accesses(move(place, chunk), chunk) >= MANY_ACCESSES)
    return len(loads) > 1 and chunk > ELEMENT_CHUNK and sum(narrow) >= NARROW_SHARE * sum(sizes.values())


def _registers(move: Move, chunk: int) -> int:
    return _accesses(move, chunk) * ceil_div(move.access_bytes, 4)


def _accesses(move: Move, chunk: int) -> int:
    return chunk // move.vector if move.has_free_axis else 1


def fill_instructions(problem: Problem, fill: Fill) -> float:
    """Of one block, for each lane."""
    moves = dict(fill.moves)

    def of_load(place: int) -> float:
        move = moves[place]
        rows, columns = fill.rows if move.has_swizzled_axis else 1, fill.chunk if move.has_free_axis else 1
        window = problem.operands[place].window
        tests = 0
        if window:
            by_column = columns // move.uncut[1] if window.tests_along(fill.order[0]) else 1
            by_row = rows if window.tests_along(fill.row_axis) and move.uncut[0] == 1 else 1
            tests = (move.tests + len(window.choices)) * by_column * by_row
        return WINDOW + TEST * tests + (rows * (ROW + ACCESS * columns / move.vector) if move.role != "mask" else 0)

    def of_part(part: Part) -> float:
        stores = sum(1 / vector + (vector > 1) / 2 for vector in fill.vectors)
        elements = fill.rows * fill.chunk * (instructions_of(part.program) + stores)
        return sum(map(of_load, part.program.loads)) + elements

    searches = sum(2 * TEST * moves[place].tests for place in fill.steady) + TEST * len(fill.parts)
    one_pass = searches + sum(map(of_part, fill.parts)) / len(fill.parts)
    return round_up(fill.sub_tiles, WARP) * (START + passes_of(problem, fill) * one_pass)


def fill_wavefronts(problem: Problem, fill: Fill) -> float:
    """Of one block's loads, through the L1 that shared memory is part of. Each cache line of a request takes one."""
    moves, spans = dict(fill.moves), _warp_spans(fill)

    def of_load(place: int) -> float:
        move, operand = moves[place], problem.operands[place]
        lines, row_bytes = 1.0, float(move.itemsize)
        for axis in operand.axes_inside_out:
            lanes, pitch = spans.get(axis, 1), operand.strides[axis] * move.itemsize
            if pitch <= max(row_bytes, LINE_BYTES / 4):
                row_bytes += (lanes * (fill.chunk if axis == fill.order[0] else 1) - 1) * pitch
            else:
                lines *= lanes
        accesses = (fill.rows if move.has_swizzled_axis else 1) * _accesses(move, fill.chunk)
        return accesses * min(lines * (1 + row_bytes / LINE_BYTES), WARP) * (move.role != "mask")

    one_pass = sum(of_load(place) for part in fill.parts for place in part.program.loads) / len(fill.parts)
    return ceil_div(fill.sub_tiles, WARP) * one_pass


def _warp_spans(fill: Fill) -> dict[int, float]:
    """A warp's lanes along each axis."""
    inside = (prod(fill.counts[axis] for axis in fill.order[:place]) for place in range(len(fill.order)))
    pairs = zip(fill.order, inside, strict=True)
    return {axis: min(max(WARP / lanes, 1), fill.counts[axis]) for axis, lanes in pairs}


def passes_of(problem: Problem, fill: Fill) -> float:
    """A warp takes one for each part that its lanes meet, and for each change along its rows."""
    spans = _warp_spans(fill)
    spans[fill.order[0]] *= fill.chunk
    spans[fill.row_axis] *= fill.rows

    def changes(place: int, axes: tuple[int, ...]) -> float:
        window, sizes = problem.operands[place].window, problem.sizes
        assert window is not None
        return sum(window.changes_along(axis, sizes[axis]) * (spans[axis] - 1) / sizes[axis] for axis in axes)

    masks = {mask for part in fill.parts for mask in part.masks}
    others = (changes(place, (fill.row_axis,)) for place in fill.steady)
    of_parts = min(sum(changes(mask, fill.order) for mask in masks), len(fill.parts) - 1)
    return 1 + max(of_parts, *others, 0)

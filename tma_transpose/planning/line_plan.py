"""Turns a problem with a recipe into the plan of a line kernel, where one can take it."""

from dataclasses import replace
from math import prod

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.ir.integers import ceil_div, is_power_of_two
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.planning.block_kernel import SUB
from tma_transpose.planning.block_plan import is_column_major, with_padded_sizes, with_role
from tma_transpose.planning.gpu import MAX_GRID, Gpu
from tma_transpose.planning.line_kernel import MAX_CHUNKS, MAX_LANES, LineKernel
from tma_transpose.planning.moves import Move, Pattern
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan


def line_length(problem: Problem) -> int | None:
    """The elements that share a scale, if the kernel applies."""
    recipe, columns = problem.recipe, problem.sizes[-1]
    assert recipe is not None
    if recipe.block not in ("row", "1x128") or (recipe.layouts, recipe.phase) != ("plain", "all"):
        return None
    length = recipe.extents[1] or columns
    return None if columns % SUB or length > MAX_LANES * MAX_CHUNKS * SUB or is_column_major(problem) else length


def plan_lines(problem: Problem, params: TransposeParams, gpu: Gpu) -> Plan:
    recipe, lanes, chunks = problem.recipe, params.lanes_along_free_side or 0, params.chunks_per_thread or 0
    assert recipe is not None
    length, held = line_length(problem), lanes * chunks * SUB
    is_legal = is_power_of_two(lanes) and lanes <= MAX_LANES and chunks <= MAX_CHUNKS
    if length is None or not is_legal or (held < length if recipe.measures_first else held != length):
        raise InvalidParams(
            f"lanes_along_free_side={lanes} times chunks_per_thread={chunks} times {SUB} must hold one block of a row, "
            "with layouts='plain'. Leave both to the heuristic."
        )
    problem, rank = with_padded_sizes(problem), len(problem.sizes)
    moves = tuple(_move(problem, o) if o.role in ("values", "mask") else None for o in problem.operands)
    data, scales = with_role(problem, "data")[0], with_role(problem, "scales")[0]
    offsets = with_role(problem, "offsets")[0] if recipe.gap else None
    shape = rank, lanes, chunks, problem.needs_wide_indices
    kernel = LineKernel(problem.program, replace(recipe, pad_to=1), moves, data, scales, offsets, *shape)
    padded = (scalar.value for scalar in problem.scalars[-2:])
    if (tiles := prod(problem.sizes[:-2]) * prod(map(ceil_div, padded, kernel.tile))) > MAX_GRID[0]:
        raise Unsupported(f"it takes {tiles} tiles, and a grid holds {MAX_GRID[0]}")
    return Plan(problem, params, gpu, kernel, (tiles, 1, 1), (None,) * len(problem.operands))


def _move(problem: Problem, operand: Operand) -> Move:
    """Plain strides are a window too."""
    rank = len(problem.sizes)
    return replace(Move.of(problem, operand, (rank - 2, rank - 1), (1, SUB)), window=Pattern.of(operand))

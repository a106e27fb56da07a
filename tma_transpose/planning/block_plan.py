"""Turns a problem with a recipe into the plan of its passes."""

from dataclasses import replace
from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.ir.integers import ceil_div, round_up
from tma_transpose.ir.parts import Part, parts_of
from tma_transpose.ir.problem import Operand, Problem, Role, Scalar
from tma_transpose.ir.recipes import WHOLE, Recipe
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.block_kernel import SIDE, SUB, THREADS, BlockKernel, Job, Side
from tma_transpose.planning.gpu import MAX_GRID, Gpu
from tma_transpose.planning.moves import Move
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.sides import is_crossing


def arranged_blocks(problem: Problem) -> tuple[Problem, tuple[Move | None, ...], tuple[Side, ...]]:
    """The problem over the kernel's axes, with their padded sizes as its last scalars; its moves; and its sides."""
    recipe, (*batch, rows, columns) = problem.recipe, range(len(problem.sizes))
    assert recipe is not None
    problem, is_grouped = with_padded_sizes(problem), bool(with_role(problem, "offsets"))
    # Recipes treat both layouts alike, so a column-major x is read along its memory. Groups tie the rows down.
    if is_swapped := not is_grouped and is_column_major(problem):
        scalars = *problem.scalars[:-2], *problem.scalars[:-3:-1]
        problem = replace(problem.reordered([*batch, columns, rows]), scalars=scalars)
    cuts_tiles = is_grouped and recipe.measures_first
    moves = tuple(_move(problem, o, cuts_tiles) if o.role in ("values", "mask") else None for o in problem.operands)
    return problem, moves, _sides(problem, recipe, is_swapped, is_grouped)


def with_padded_sizes(problem: Problem) -> Problem:
    assert problem.recipe is not None
    padded = round_up(problem.sizes[-2], problem.recipe.pad_to), problem.sizes[-1]
    return replace(problem, scalars=(*problem.scalars, *(Scalar("int64", None, size) for size in padded)))


def plan_blocks(problem: Problem, params: TransposeParams, gpu: Gpu) -> Plan:
    problem, moves, sides = arranged_blocks(problem)
    recipe = problem.recipe
    assert recipe is not None
    tiles = prod(problem.sizes[:-2]) * prod(ceil_div(padded.value, SIDE) for padded in problem.scalars[-2:])
    if tiles > MAX_GRID[0]:
        raise Unsupported(f"it takes {tiles} tiles, and a grid holds {MAX_GRID[0]}")
    # An argument, so that lengths which change share a kernel.
    walks_down = params.tile_order == "output" and any(side.is_crossing for side in sides)
    problem = replace(problem, scalars=(*problem.scalars, Scalar("bool", None, walks_down)))
    parts = parts if len(parts := block_parts(problem, moves)) > 1 else ()
    masks = (problem.operands[mask].window for part in parts for mask in part.masks)
    kernel = BlockKernel(
        job="cast",
        program=problem.program,
        recipe=replace(recipe, pad_to=1, phase="all"),
        moves=moves,
        sides=sides,
        offsets=next(iter(with_role(problem, "offsets")), None),
        rank=len(problem.sizes),
        resident_blocks=min(params.given()["resident_blocks"], gpu.threads_per_sm // THREADS),
        wide_indices=problem.needs_wide_indices,
        parts=parts,
        has_narrow_warps=any(mask and mask.uncut_length(len(problem.sizes) - 1, SIDE) < SIDE for mask in masks),
    )
    jobs: list[Job] = ["clear", "measure"] if recipe.measures_first and recipe.phase != "cast" else []
    jobs += ["cast"] if recipe.phase != "measure" else []
    maxima = max((problem.span_of(problem.operands[place]) for place in with_role(problem, "maxima")), default=0)
    blocks = {"clear": min(ceil_div(maxima, THREADS), tiles), "measure": tiles, "cast": tiles}
    no_maps = (None,) * len(problem.operands)
    *earlier, last = (
        Plan(problem, params, gpu, replace(kernel, job=job), (blocks[job], 1, 1), no_maps) for job in jobs
    )
    return replace(last, earlier=tuple(earlier))


def block_parts(problem: Problem, moves: tuple[Move | None, ...]) -> tuple[Part, ...]:
    """By the masks that cut no row of a sub-tile."""
    masks = {place: move for place, move in enumerate(moves) if move and move.role == "mask"}
    known = (place for place, move in masks.items() if move.uncut[1] == SUB)
    return parts_of(problem.program, frozenset(masks), frozenset(known))


def with_role(problem: Problem, role: Role) -> list[int]:
    return [place for place, operand in enumerate(problem.operands) if operand.role == role]


def is_column_major(problem: Problem) -> bool:
    whole = [operand for operand in problem.operands if operand.role == "values" and all(operand.strides[-2:])]
    return sum(problem.bytes_of(operand) * (1 if is_crossing(operand) else -1) for operand in whole) > 0


def _move(problem: Problem, operand: Operand, cuts_tiles: bool) -> Move:
    """A vector lies inside the tensor whole or not at all, and a group may start at any row."""
    axes, crossing = (len(problem.sizes) - 2, len(problem.sizes) - 1), is_crossing(operand)
    move = Move.of(problem, operand, axes, (1 if cuts_tiles else SUB, SUB), crossing)
    if operand.is_output:
        return replace(move, has_swizzled_axis=True, has_free_axis=True)
    if (window := operand.window) and operand.role == "values" and not window.table:  # as a scale, over its block
        differs = [bool(window.address.factors[axis]) or n < SUB for axis, n in zip(axes, move.uncut, strict=True)]
        rows, columns = move.has_swizzled_axis and differs[0], move.has_free_axis and differs[1]
        return replace(move, has_swizzled_axis=rows, has_free_axis=columns)
    return move


def _sides(problem: Problem, recipe: Recipe, is_swapped: bool, is_grouped: bool) -> tuple[Side, ...]:
    def operand(role: Role, place: int) -> int | None:
        """Layouts that share their maxima both get the one operand."""
        return [None, *with_role(problem, role)[: place + 1]][-1]

    def length(place: int | None) -> int:
        return 1 if place is None else problem.sizes_of(problem.operands[place])[-1]

    sides = []
    for place, transposed in enumerate(recipe.transposed):
        data, scales, maxima = operand("data", place), operand("scales", place), operand("maxima", place)
        is_apart = is_grouped and recipe.sets_groups_apart(transposed)
        is_aligned = length(data) % SUB == 0 and (is_apart or not (is_grouped and transposed))
        spans_rows = is_grouped and recipe.token_extent(transposed) == WHOLE
        scale_vector = gcd(length(scales), SIDE // (recipe.extents[1] or SIDE))
        ways = transposed != is_swapped, is_aligned, spans_rows, is_apart
        sides.append(Side(*ways, scale_vector, data, scales, maxima))
    return tuple(sides)

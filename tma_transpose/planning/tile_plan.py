"""Turns complete parameters into the plan of a tile kernel, or says which of them are illegal."""

from dataclasses import replace
from math import prod

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.ir.integers import ceil_div, is_power_of_two
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.gpu import LINE_BYTES, MAX_GRID, MAX_THREADS_PER_BLOCK, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.moves import Move
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.sides import (
    arranged,
    is_crossing,
    map_axes,
    moves_by_tma,
    repeats_first,
    tma_obstacle,
    transposing_operands,
)
from tma_transpose.planning.tensor_map import TensorMap, map_of, violations
from tma_transpose.planning.tile_kernel import TileKernel

MAX_SUB_TILE = 256  # elements; a thread has 255 registers
MAX_CHUNKS_PER_THREAD = 256  # the loop over them is unrolled


def plan_tiles(problem: Problem, params: TransposeParams, gpu: Gpu) -> Plan:
    problem = arranged(problem, params)
    given = params.given()
    chunk, width = given["elements_per_chunk"], given["sub_tile_width"]
    _check_sub_tile(problem, chunk, width)
    threads = _count_threads(params)
    moves = _spanning_outputs(problem, [_move(problem, operand, params, gpu) for operand in problem.operands])
    if params.method == "tma":
        _check_transposing_list(problem, params, gpu)
    interleaved = bool(params.interleave_rows) and chunk > 1 and _can_interleave(problem, moves, chunk, gpu)
    if params.interleave_rows and chunk > 1:
        params = replace(params, interleave_rows=interleaved)
    tiles = [*problem.sizes[:-2], *map(ceil_div, problem.sizes[-2:], (given["tile_size2"], given["tile_size1"]))]
    grid_axes = _grid_axes(problem, params, gpu, tiles)
    kernel = TileKernel(
        program=problem.program,
        moves=moves,
        batch_rank=len(problem.sizes) - 2,
        tile_free=given["tile_size1"],
        tile_swizzled=given["tile_size2"],
        chunk=chunk,
        width=width,
        lanes_free=given["lanes_along_free_side"],
        threads=threads,
        interleaved=interleaved,
        grid_axes=grid_axes,
        cache_policy=given["cache_policy"],
        store_cache_policy=given["store_cache_policy"],
        wide_indices=problem.needs_wide_indices,
    )
    _check_boxes(kernel)
    x, y, z = (prod(tiles[axis] for axis in axes) for axes in grid_axes)
    maps = tuple(
        tensor_map(kernel, problem, operand, move) if move.by_tma else None
        for operand, move in zip(problem.operands, moves, strict=True)
    )
    notes = tuple(filter(None, (tma_obstacle(problem, o, gpu) for o in problem.operands if o.role == "values")))
    return Plan(problem, params, gpu, kernel, (x, y, z), maps, notes)


def tensor_map(kernel: TileKernel, problem: Problem, operand: Operand, move: Move) -> TensorMap:
    if kernel.interleaved and move.is_crossing:
        return _interleaved_map(problem, operand, kernel.chunk, kernel.box(move), kernel.swizzle(move))
    return map_of(operand, problem.sizes, map_axes(operand), kernel.box(move), kernel.swizzle(move))


def _interleaved_map(problem: Problem, operand: Operand, chunk: int, box: tuple[int, ...], swizzle: int) -> TensorMap:
    """The free axis becomes two: which chunk, then where in the chunk."""
    whole = map_of(operand, problem.sizes, map_axes(operand), ())
    (row, free, *batch), (unit, pitch, *batch_strides) = whole.sizes, whole.strides
    sizes, strides = (row, free // chunk, chunk, *batch), (unit, pitch * chunk, pitch, *batch_strides)
    return replace(whole, sizes=sizes, strides=strides, box=(*box, *[1] * (len(sizes) - len(box))), swizzle=swizzle)


def _can_interleave(problem: Problem, moves: tuple[Move, ...], chunk: int, gpu: Gpu) -> bool:
    """It takes one more axis of the tensor map."""
    swizzled = [o for o, move in zip(problem.operands, moves, strict=True) if move.by_tma and move.is_crossing]
    maps = (_interleaved_map(problem, o, chunk, (VECTOR_BYTES // o.itemsize,), 0) for o in swizzled)
    return bool(swizzled) and not any(violations(candidate, gpu) for candidate in maps)


def _move(problem: Problem, operand: Operand, params: TransposeParams, gpu: Gpu) -> Move:
    axes, given = (len(problem.sizes) - 2, len(problem.sizes) - 1), params.given()
    sub_tile = given["sub_tile_width"], given["elements_per_chunk"]
    return Move.of(problem, operand, axes, sub_tile, is_crossing(operand), moves_by_tma(problem, operand, params, gpu))


def _spanning_outputs(problem: Problem, moves: list[Move]) -> tuple[Move, ...]:
    """An output has only the axes of its inputs. Where all of them are broadcast, one is read with a stride of 0."""
    for loads in filter(None, problem.program.loads_of_results):
        if not any(moves[load].has_swizzled_axis for load in loads):
            moves[min(loads)] = replace(moves[min(loads)], has_swizzled_axis=True)
        if not any(moves[load].has_free_axis for load in loads):
            moves[min(loads)] = replace(moves[min(loads)], has_free_axis=True)
    return tuple(moves)


def _check_sub_tile(problem: Problem, chunk: int, width: int) -> None:
    # A kernel tests only one corner of a sub-tile against the bounds, so it must not straddle them.
    for name, value, size in zip(
        ("sub_tile_width", "elements_per_chunk"), (width, chunk), problem.sizes[-2:], strict=True
    ):
        if not is_power_of_two(value) or size % value:
            raise InvalidParams(
                f"{name}={value} must be a power of two that divides its axis, of size {size}. "
                f"Try {gcd(size, value, VECTOR_BYTES)}."
            )
    if chunk * width > MAX_SUB_TILE:
        raise InvalidParams(
            f"elements_per_chunk={chunk} times sub_tile_width={width} is over the {MAX_SUB_TILE} elements "
            "that a thread can hold. Lower one of them."
        )


def _count_threads(params: TransposeParams) -> int:
    given = params.given()
    lanes, chunk, width = given["lanes_along_free_side"], given["elements_per_chunk"], given["sub_tile_width"]
    if WARP % lanes:
        raise InvalidParams(f"lanes_along_free_side={lanes} must divide the warp's {WARP} lanes.")
    for name, step, factors in (
        ("tile_size1", lanes * chunk, f"lanes_along_free_side={lanes} times elements_per_chunk={chunk}"),
        ("tile_size2", WARP // lanes * width, f"the other {WARP // lanes} lanes times sub_tile_width={width}"),
        ("chunks_per_thread", width, "sub_tile_width"),
    ):
        if given[name] % step:
            raise InvalidParams(f"{name}={given[name]} must be a multiple of {step}, which is {factors}.")
    chunks, per_thread = given["tile_size1"] * given["tile_size2"] // chunk, given["chunks_per_thread"]
    if per_thread > MAX_CHUNKS_PER_THREAD:
        raise InvalidParams(f"chunks_per_thread={per_thread} is over {MAX_CHUNKS_PER_THREAD}. Use a smaller tile.")
    if chunks % (per_thread * WARP) or chunks // per_thread > MAX_THREADS_PER_BLOCK:
        raise InvalidParams(
            f"chunks_per_thread={per_thread} shares the tile's {chunks} chunks among {chunks / per_thread:g} threads, "
            f"which must be a multiple of {WARP}, up to {MAX_THREADS_PER_BLOCK}. Change it or the tile."
        )
    return int(chunks // per_thread)


def _check_transposing_list(problem: Problem, params: TransposeParams, gpu: Gpu) -> None:
    obstacles = [tma_obstacle(problem, operand, gpu) for operand in transposing_operands(problem, params)]
    if None not in obstacles:
        mode = params.is_output_smem_transpose
        raise InvalidParams(
            f"is_output_smem_transpose={mode} leaves the list of swizzled TMA {'stores' if mode else 'loads'} empty "
            f"({'; '.join(map(str, obstacles)) or 'no such operand is transposed'}). "
            "Leave it and `method` to the heuristic."
        )


def _check_boxes(kernel: TileKernel) -> None:
    for move in kernel.moves:
        if not (move.by_tma and move.is_crossing):
            continue
        row = kernel.tile_swizzled * move.itemsize
        if row not in (16, 32, 64) and row % LINE_BYTES:
            raise InvalidParams(
                f"tile_size2={kernel.tile_swizzled} makes the rows of {move.name} {row} bytes wide. "
                f"A swizzle needs 16, 32, 64 or a multiple of {LINE_BYTES}."
            )
        if kernel.tile_free % 8:
            raise InvalidParams(f"tile_size1={kernel.tile_free} must be a multiple of the swizzle's 8 rows.")


def _grid_axes(problem: Problem, params: TransposeParams, gpu: Gpu, tiles: list[int]) -> tuple[tuple[int, ...], ...]:
    """One axis each for x and y spares every thread a division."""
    side = problem.outputs if params.tile_order == "output" else problem.inputs
    tiled = [operand for operand in side if operand.is_tiled] or problem.outputs
    leader = max(tiled, key=is_crossing)
    first, second, *rest = repeats_first(problem, gpu, leader.axes_inside_out)
    for axes in (((first,), (second,), tuple(rest[::-1])), ((*rest[::-1], second, first), (), ())):
        if all(prod(tiles[a] for a in group) <= limit for group, limit in zip(axes, MAX_GRID, strict=True)):
            return axes
    raise Unsupported(f"it takes {prod(tiles)} tiles, and a grid holds {MAX_GRID[0]}")

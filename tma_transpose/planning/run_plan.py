"""Turns complete parameters into the plan of a run kernel, or says which of them are illegal."""

from dataclasses import replace
from math import gcd, prod

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.ir.integers import ceil_div, ceil_power_of_two, round_up
from tma_transpose.ir.problem import Operand, Problem, span
from tma_transpose.planning.gpu import MAX_GRID, MAX_THREADS_PER_BLOCK, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.sides import along_output, tma_obstacle


def runs_obstacle(problem: Problem) -> str | None:
    if not problem.program.is_copy:
        return "it is not a plain copy of one tensor"
    for operand in problem.operands:
        if operand.stages:
            return f"{operand.name} has moves that come to more than strides"
        if not operand.is_tiled or min(operand.strides) != 1:
            return f"{operand.name} is broadcast or has no contiguous axis"
    return None


def tile_extents(problem: Problem, output_run: int, input_run: int) -> tuple[int, ...]:
    """A tile that holds about that many neighbouring elements of each side."""
    source, target = problem.operands
    extents = [1] * len(problem.sizes)
    for operand, wanted in ((source, input_run), (target, output_run)):
        inside = 1
        for axis in operand.axes_inside_out:
            # A run's outermost axis is cut at a power of two, which keeps whole sectors and banks in step.
            rows = ceil_div(wanted, inside)
            extent = max(ceil_power_of_two(rows) if inside > 1 else rows, extents[axis])
            # An axis that would leave a sliver for a second tile is taken whole, which joins its rows into one run.
            extents[axis] = problem.sizes[axis] if problem.sizes[axis] < 2 * extent else extent
            if extents[axis] < problem.sizes[axis]:
                break
            inside *= extents[axis]
    return tuple(extents)


def plan_runs(problem: Problem, params: TransposeParams, gpu: Gpu) -> Plan:
    if obstacle := runs_obstacle(problem):
        raise InvalidParams(f"method='runs' does not apply: {obstacle}. Leave `method` to the heuristic.")
    given = params.given()
    source, target = problem.operands
    tile = tile_extents(problem, given["tile_size1"], given["tile_size2"])
    kernel = lay_out(problem, tile, SECTOR_BYTES if params.whole_sectors else VECTOR_BYTES)
    halo = kernel.halo
    tiles = [ceil_div(size + extra, extent) for size, extra, extent in zip(problem.sizes, halo, tile, strict=True)]
    if prod(tiles) > MAX_GRID[0]:
        raise Unsupported(f"it takes {prod(tiles)} tiles, and a grid holds {MAX_GRID[0]}")
    leader = target if params.tile_order == "output" else source
    order = tuple(axis for axis in leader.axes_inside_out if tiles[axis] > 1) or (0,)
    x, y, *rest = *(tiles[axis] for axis in order), 1
    is_flat = y > MAX_GRID[1] or prod(rest) > MAX_GRID[2]
    threads = round_up(ceil_div(kernel.store_runs * kernel.store_vectors, given["chunks_per_thread"]), WARP)
    if threads > MAX_THREADS_PER_BLOCK:
        raise InvalidParams(
            f"chunks_per_thread={params.chunks_per_thread} needs {threads} threads for a tile of {tile}, "
            f"and a block holds {MAX_THREADS_PER_BLOCK}. Raise it, or use a smaller tile."
        )
    tiled = along_output(problem)
    notes = tuple(filter(None, (tma_obstacle(tiled, operand, gpu) for operand in tiled.operands)))
    kernel = replace(
        kernel,
        bulk=given["use_tma_load"],
        grid_order=order,
        flat_grid=is_flat,
        threads=threads,
        cache_policy=given["cache_policy"],
    )
    return Plan(
        problem, params, gpu, kernel, (prod(tiles), 1, 1) if is_flat else (x, y, prod(rest)), (None, None), notes
    )


def lay_out(problem: Problem, tile: tuple[int, ...], granule: int) -> RunKernel:
    """A tile's runs and its place in shared memory, with nothing yet about the launch."""
    source, target = problem.operands
    store_rank = run_rank(problem, target, tile)
    pitch = _run_pitch(problem, target, tile, store_rank)
    shift_step = max(gcd(target.alignment, pitch) // source.itemsize, 1)
    if target.alignment == VECTOR_BYTES and pitch % granule == 0:
        granule = 0
    kernel = RunKernel(
        itemsize=source.itemsize,
        tile=tile,
        halo=_halo(problem, tile, store_rank, granule, shift_step),
        input_order=tuple(source.axes_inside_out),
        load_rank=run_rank(problem, source, tile),
        store_rank=store_rank,
        store_granule=granule,
        shift_step=shift_step,
        ragged_end=gcd(source.alignment, span(problem.sizes, source.strides) * source.itemsize) < VECTOR_BYTES,
        wide_indices=problem.needs_wide_indices,
    )
    return _with_shared_layout(kernel, problem)


def run_rank(problem: Problem, operand: Operand, tile: tuple[int, ...]) -> int:
    """How many of the operand's innermost axes are contiguous within the tile."""
    inner, *outer = operand.axes_inside_out
    rank = 1
    for axis in outer:
        is_adjacent = operand.strides[axis] == operand.strides[inner] * problem.sizes[inner]
        if tile[inner] < problem.sizes[inner] or not is_adjacent or tile[axis] == 1:
            break
        inner, rank = axis, rank + 1
    return rank


def starts_aligned(problem: Problem, operand: Operand, tile: tuple[int, ...], rank: int, unit: int) -> bool:
    """Whether every run of every tile starts a multiple of `unit` bytes from an aligned address."""
    return operand.alignment == VECTOR_BYTES and _run_pitch(problem, operand, tile, rank) % unit == 0


def _run_pitch(problem: Problem, operand: Operand, tile: tuple[int, ...], rank: int) -> int:
    """The most bytes that divide the distance between any two runs."""
    last, *outer = operand.axes_inside_out[rank - 1 :]
    steps = [operand.strides[axis] for axis in outer]
    if tile[last] < problem.sizes[last]:
        steps.append(operand.strides[last] * tile[last])
    return gcd(*steps) * operand.itemsize


def _halo(problem: Problem, tile: tuple[int, ...], rank: int, granule: int, shift_step: int) -> tuple[int, ...]:
    itemsize, last = problem.outputs[0].itemsize, len(tile) - rank
    halo = [0] * len(tile)
    # Only tiles that all shift by the same amount can hand their ends to their neighbours.
    if granule and tile[last] < problem.sizes[last] and prod(tile[last:]) * itemsize % granule == 0:
        halo[last] = ceil_div(granule // itemsize - shift_step, prod(tile[last + 1 :]))
    return tuple(halo)


def _with_shared_layout(kernel: RunKernel, problem: Problem) -> RunKernel:
    source, gathered = problem.inputs[0], len(kernel.tile) - 1
    order, rank = kernel.input_order, kernel.load_rank
    last = order[rank - 1]
    is_aligned = starts_aligned(problem, source, kernel.tile, rank, VECTOR_BYTES) and not kernel.halo[last]
    slack = 0 if is_aligned else VECTOR_BYTES - kernel.itemsize
    strides, skew, rows, inside = [0] * len(order), 0, kernel.loaded[last], kernel.itemsize
    for place, axis in enumerate(order):
        extent = kernel.loaded[axis]
        stride = inside
        if place >= rank:
            stride += slack + (source.strides[axis] * kernel.itemsize - inside - slack) % VECTOR_BYTES
            if kernel.store_rank > 1 and axis > gathered - kernel.store_rank and stride % 32 == 0:
                stride += VECTOR_BYTES  # a warp gathers across this axis, so its rows must not share banks
        strides[axis] = stride if extent > 1 or place < rank else 0
        inside += (extent - 1) * stride
        # Neighbouring lanes gather from rows one vector apart. An odd count of 16 bytes puts them in different banks.
        if axis == gathered and place > 0 and extent >= 2 * kernel.vector and stride * kernel.vector % 32 == 0:
            skew = VECTOR_BYTES
            inside += (extent - 1) // kernel.vector * skew
            if place < rank:
                rank, rows = place + 1, kernel.vector
                is_aligned &= all(source.strides[a] * kernel.itemsize % VECTOR_BYTES == 0 for a in order[rank:])
                slack = 0 if is_aligned else VECTOR_BYTES - kernel.itemsize
    vectors = ceil_div(rows * strides[order[rank - 1]] + slack, VECTOR_BYTES)
    return replace(
        kernel, shared_strides=tuple(strides), skew=skew, load_rank=rank, load_rows=rows, load_vectors=vectors
    )

"""Sizes the run kernel's tile: lists the candidates, and takes the one that wastes least.

The costs are a fit to a sweep on an H100, which docs/performance.md describes.
"""

from itertools import product
from math import inf, prod
from operator import add, itemgetter

from tma_transpose.heuristics.memory import MAX_CHEAP_COST, is_small, load_policy, resident_blocks
from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.planning.gpu import LINE_BYTES, MAX_THREADS_PER_BLOCK, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import arena_bytes
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.run_plan import lay_out, leaders, run_rank, runs_obstacle, starts_aligned, tile_extents
from tma_transpose.validators.bank_conflicts import access_costs

RUN_BYTES = [2**power for power in range(6, 15)]
MAX_TILE_BYTES = 32 * 1024  # with more, too few blocks fit on an SM to overlap their loads and stores
# What a run costs, as bytes of further traffic.
LOAD_COST = 0.5
SPLIT_LOAD_COST = 13  # where it starts within a cache line, or the tensor is small and each request's latency shows
STORE_COST = 0.7
SHIFT_COST = 3.1  # more, where its stores start within a sector
SPLIT_SECTOR_COST = 19  # more again, where no halo lets it store whole sectors
CUT_COST = 22  # for each row of the output whose ends are stored element by element
# What a block costs, as a share of the time: starting it, and holding its tile. The sum is least at 8 KB.
BLOCK_COST_BYTES = 84
TILE_COST_PER_BYTE = 1.3e-6
SMALL_TILE_COST_PER_ELEMENT = 9.5e-6  # more, where there are too few waves for loads to overlap a long gather
IDLE_THREAD_COST = 0.07  # at one byte an element; wider elements leave more time to spare
HALO_COST = 0.29  # likewise. L2 serves most of those rows, so they cost only instructions.
SMALL_HALO_COST = 0.38  # more, where neighbouring blocks start together and each fetches those rows itself
LAST_WAVE_COST = 0.15  # of the time of one block on each SM, during which the GPU drains
CYCLES_PER_SECOND = 1.75e9  # an SM's clock under load
FREE_GATHER_SHARE = 0.7  # of shared memory's time; the loads need the rest
CONFLICT_COST = 0.22  # of the time beyond that share, since other blocks load meanwhile
MAX_THREADS_AT_TWO_VECTORS = 320  # up to tiles of 10 KB, two vectors a thread gain as much as 13 points over four
BULK_MIN_BYTES = 512  # one bulk copy of fewer bytes takes longer than a 16-byte copy from each of many threads
# A tiny tensor is loaded with no cap on blocks, and with evict_first. Past this share of L2 that costs 3 to 7 points.
TINY_SHARE_OF_L2 = 1 / 3
TINY_BULK_MIN_BYTES = 160  # evict_first needs a bulk copy, and repays a shorter one


def has_a_fitting_tile(problem: Problem) -> bool:
    """With many operands, or many layouts among them, even the shortest runs make too large a tile."""
    if runs_obstacle(problem):
        return False
    tile = tile_extents(problem, *(RUN_BYTES[0] // side.itemsize for side in leaders(problem)[::-1]))
    held = arena_bytes(lay_out(problem, tile, SECTOR_BYTES).buffers)
    return max(held, prod(tile) * _itemsize(problem)) <= 2 * MAX_TILE_BYTES


def choose_runs(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    if runs_obstacle(problem):
        return params  # the plan says why
    sides = zip((params.tile_size1, params.tile_size2), leaders(problem)[::-1], strict=True)
    wanted = product(*([given] if given else [run // side.itemsize for run in RUN_BYTES] for given, side in sides))
    candidates = {tuple(map(int, tile_extents(problem, *runs))): runs for runs in wanted}
    kernel = _least_wasteful(problem, gpu, list(candidates))
    tile, vectors = kernel.tile, kernel.most_vectors
    # Four vectors spread a thread's index arithmetic well, but leave a small tile too few threads to hide its gather.
    chunks = min(2 if vectors <= 2 * MAX_THREADS_AT_TWO_VECTORS else 4, vectors // (2 * WARP))
    chunks = max(chunks, ceil_div(vectors, MAX_THREADS_PER_BLOCK))
    is_tiny = problem.moved_bytes <= TINY_SHARE_OF_L2 * gpu.l2_bytes
    least_bulk = TINY_BULK_MIN_BYTES if is_tiny else BULK_MIN_BYTES
    busiest = max(kernel.loads, key=lambda load: load.runs)
    is_bulk = busiest.vectors * VECTOR_BYTES >= least_bulk or params.cache_policy not in (None, "normal")
    params = params.filled(use_tma_load=is_bulk)
    # Gathering single bytes, or a dear operation, takes long enough that the memory would idle under a cap.
    is_capped = _itemsize(problem) > 1 and max(problem.program.costs, default=0) <= MAX_CHEAP_COST and not is_tiny
    return params.filled(
        is_output_smem_transpose=False,
        use_tma_store=False,
        tile_size1=candidates[tile][0],
        tile_size2=candidates[tile][1],
        chunks_per_thread=chunks,
        whole_sectors=True,
        cache_policy=load_policy(params, all_at_once=is_tiny),
        # One more than a tile kernel gets, to cover the gather.
        resident_blocks=resident_blocks(problem, gpu, problem.count_tiles(tile)) + 1 if is_capped else None,
    )


def _itemsize(problem: Problem) -> float:
    """Of the copy that would move as many bytes for each element."""
    return problem.moved_bytes / 2 / prod(problem.sizes)


def _staged_bytes(problem: Problem, tile: tuple[int, ...]) -> int:
    return sum(prod(tile[axis] for axis in operand.axes_inside_out) * operand.itemsize for operand in problem.inputs)


def _least_wasteful(problem: Problem, gpu: Gpu, tiles: list[tuple[int, ...]]) -> RunKernel:
    fitting = [tile for tile in tiles if _staged_bytes(problem, tile) <= MAX_TILE_BYTES]
    kernels = [lay_out(problem, tile, SECTOR_BYTES) for tile in fitting or [min(tiles, key=prod)]]
    if len(kernels) == 1:
        return kernels[0]
    ranked = sorted(((_waste(problem, gpu, kernel), kernel) for kernel in kernels), key=itemgetter(0))
    best, least = ranked[0][1], inf
    for waste, kernel in ranked:
        if waste >= least:  # counting conflicts is slow, and they only add
            break
        if (total := waste + _conflict_waste(problem, gpu, kernel)) < least:
            best, least = kernel, total
    return best


def _conflict_waste(problem: Problem, gpu: Gpu, kernel: RunKernel) -> float:
    """Shared memory makes one pass a cycle. Past a share of that, the gather sets the pace and DRAM waits."""
    passes = sum(cost.wavefronts for cost in access_costs(kernel))
    cycles = 2 * prod(kernel.tile) * _itemsize(problem) / gpu.bytes_per_sm_second * CYCLES_PER_SECOND
    return CONFLICT_COST * max(passes / cycles - FREE_GATHER_SHARE, 0)


def _waste(problem: Problem, gpu: Gpu, kernel: RunKernel) -> float:
    """The share by which this tile is expected to be slower than a copy."""
    tile, itemsize, small = kernel.tile, _itemsize(problem), is_small(problem, gpu)
    tile_bytes, tiles = prod(tile) * itemsize, problem.count_tiles(tile)
    used_bytes, halo_cost = problem.moved_bytes / 2 / tiles, HALO_COST / itemsize + small * SMALL_HALO_COST
    in_runs = 0.0  # bytes for each element
    for operand in (operand for operand in problem.inputs if any(operand.strides)):
        starts_on_lines = starts_aligned(problem, operand, tile, run_rank(problem, operand, tile), LINE_BYTES)
        cost = LOAD_COST if starts_on_lines and not small else SPLIT_LOAD_COST
        in_runs += (
            cost / _run_length(problem, operand, tile) * prod(tile[a] for a in operand.axes_inside_out) / prod(tile)
        )
    for operand, store in zip(problem.outputs, kernel.stores, strict=True):
        cost = STORE_COST + bool(store.granule) * (SHIFT_COST + (0 if store.halo else SPLIT_SECTOR_COST))
        in_runs += cost / _run_length(problem, operand, tile)
        in_runs += CUT_COST * (store.shift_step < store.vector) / prod(problem.sizes[axis] for axis in store.order)
    return (
        in_runs / itemsize
        + halo_cost * (prod(map(add, tile, kernel.halo)) / prod(tile) - 1) / itemsize
        + IDLE_THREAD_COST * (tile_bytes / used_bytes - 1) / itemsize
        + BLOCK_COST_BYTES / used_bytes
        + TILE_COST_PER_BYTE * tile_bytes
        + SMALL_TILE_COST_PER_ELEMENT * small * prod(tile)
        + LAST_WAVE_COST * gpu.multiprocessors / tiles
    )


def _run_length(problem: Problem, operand: Operand, tile: tuple[int, ...]) -> float:
    """Elements on average, partial tiles included."""
    axes = operand.axes_inside_out[: run_rank(problem, operand, tile)]
    return prod(problem.sizes[axis] / ceil_div(problem.sizes[axis], tile[axis]) for axis in axes)

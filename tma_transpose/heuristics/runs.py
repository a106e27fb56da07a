"""Sizes the run kernel's tile: lists the candidates, and takes the one that wastes least.

The costs are a fit to sweeps of 150 shapes on an H100, which docs/performance.md describes.
"""

from itertools import product
from math import prod

from tma_transpose.heuristics.memory import is_small, load_policy, resident_blocks
from tma_transpose.planning.gpu import LINE_BYTES, MAX_THREADS_PER_BLOCK, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.integers import ceil_div
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.problem import Operand, Problem
from tma_transpose.planning.run_plan import run_rank, runs_obstacle, starts_aligned, store_shift, tile_extents

RUN_BYTES = [2**power for power in range(6, 15)]
MAX_TILE_BYTES = 32 * 1024
# What a run costs, as bytes of further traffic.
LOAD_COST = 0.5
SPLIT_LOAD_COST = 8  # where it starts within a cache line, or the tensor is small and each request's latency shows
STORE_COST = 1
SHIFT_COST = 4  # more, where its stores start within a cache line
CUT_COST = 24  # more again, where its ends are stored element by element
# What a block costs, as a share of the time: starting it, and holding its tile. The sum is least at 8 KB.
BLOCK_COST_BYTES = 32
TILE_COST_PER_BYTE = 5e-7
IDLE_THREAD_COST = 0.5  # at one byte an element; wider elements leave more time to spare
LAST_WAVE_COST = 0.1
BULK_MIN_BYTES = 512  # one bulk copy of fewer bytes takes longer than a 16-byte copy from each of many threads


def choose_runs(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    if runs_obstacle(problem):
        return params  # the plan says why
    source = problem.inputs[0]
    sizes = [run // source.itemsize for run in RUN_BYTES]
    wanted = product(*([given] if given else sizes for given in (params.tile_size1, params.tile_size2)))
    candidates = {tile_extents(problem, *runs): runs for runs in wanted}
    tile = min(candidates, key=lambda tile: _waste(problem, gpu, tile))

    stored = prod(tile[-run_rank(problem, problem.outputs[0], tile) :])
    vectors = prod(tile) // stored * ceil_div(stored * source.itemsize, VECTOR_BYTES)
    # Four vectors spread a thread's index arithmetic well. Two are faster while the GPU has threads to spare.
    has_spare_threads = problem.moved_bytes // 2 <= 2 * VECTOR_BYTES * gpu.multiprocessors * gpu.threads_per_sm
    chunks = min(2 if has_spare_threads else 4, vectors // (2 * WARP))
    shifted_vectors = vectors + prod(tile) // stored * SECTOR_BYTES // VECTOR_BYTES
    chunks = max(chunks, ceil_div(shifted_vectors, MAX_THREADS_PER_BLOCK))
    is_bulk = _run_bytes(problem, source, tile) >= BULK_MIN_BYTES or params.cache_policy not in (None, "normal")
    params = params.filled(use_tma_load=is_bulk)
    # Gathering single bytes takes long enough that the memory would idle under a cap.
    is_capped = source.itemsize > 1 and not is_small(problem, gpu)
    return params.filled(
        is_output_smem_transpose=False,
        use_tma_store=False,
        tile_size1=candidates[tile][0],
        tile_size2=candidates[tile][1],
        chunks_per_thread=chunks,
        whole_sectors=True,
        cache_policy=load_policy(problem, gpu) if params.use_tma_load else "normal",
        # One more than a tile kernel gets, to cover the gather.
        resident_blocks=resident_blocks(problem, gpu, _count_tiles(problem, tile)) + 1 if is_capped else None,
    )


def _waste(problem: Problem, gpu: Gpu, tile: tuple[int, ...]) -> float:
    """The share by which this tile is expected to be slower than a copy."""
    source, target = problem.operands
    tile_bytes, tiles = prod(tile) * source.itemsize, _count_tiles(problem, tile)
    if tile_bytes > MAX_TILE_BYTES:
        return float(tile_bytes)
    used_bytes = problem.moved_bytes / 2 / tiles
    starts_on_lines = starts_aligned(problem, source, tile, run_rank(problem, source, tile), LINE_BYTES)
    granule, halo = store_shift(problem, tile, run_rank(problem, target, tile), SECTOR_BYTES)
    load_cost = LOAD_COST if starts_on_lines and not is_small(problem, gpu) else SPLIT_LOAD_COST
    store_cost = STORE_COST + (0 if not granule else SHIFT_COST if any(halo) else SHIFT_COST + CUT_COST)
    return (
        load_cost / _run_bytes(problem, source, tile)
        + store_cost / _run_bytes(problem, target, tile)
        + IDLE_THREAD_COST * (tile_bytes / used_bytes - 1) / source.itemsize
        + BLOCK_COST_BYTES / used_bytes
        + TILE_COST_PER_BYTE * tile_bytes
        + LAST_WAVE_COST * gpu.multiprocessors / tiles
    )


def _run_bytes(problem: Problem, operand: Operand, tile: tuple[int, ...]) -> float:
    """On average, partial tiles included."""
    axes = operand.axes_inside_out[: run_rank(problem, operand, tile)]
    return operand.itemsize * prod(problem.sizes[axis] / ceil_div(problem.sizes[axis], tile[axis]) for axis in axes)


def _count_tiles(problem: Problem, tile: tuple[int, ...]) -> int:
    return prod(map(ceil_div, problem.sizes, tile))

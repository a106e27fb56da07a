"""Lists the tiles of the run kernel, and derives the other parameters of each."""

from dataclasses import replace
from itertools import product
from math import prod

from tma_transpose.heuristics.fills import ELEMENT_CHUNK, sub_tiles
from tma_transpose.heuristics.memory import MAX_CHEAP_COST, copy_itemsize, load_policy, resident_blocks
from tma_transpose.ir.integers import ceil_div, round_up
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.division import gathered, needs_fill
from tma_transpose.planning.gpu import MAX_THREADS_PER_BLOCK, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import arena_bytes
from tma_transpose.planning.run_kernel import LINE_VECTORS, RunKernel
from tma_transpose.planning.run_plan import lay_out, leaders, runs_obstacle, tile_extents, with_free_rows

RUN_BYTES = [2**power for power in range(6, 15)]
MAX_TILE_BYTES = 32 * 1024  # with more, too few blocks fit on an SM to overlap their loads and stores
MAX_FILLED_TILE_BYTES = 48 * 1024  # instructions set a fill's pace, and a larger tile spends fewer on its edges
MAX_THREADS_AT_TWO_VECTORS = 320  # up to tiles of 10 KB, two vectors a thread gain as much as 13 points over four
BULK_MIN_BYTES = 512  # one bulk copy of fewer bytes takes longer than a 16-byte copy from each of many threads
# A tiny tensor is loaded with no cap on blocks, and with evict_first. Past this share of L2 that costs 3 to 7 points.
TINY_SHARE_OF_L2 = 1 / 3
MOST_FILLED_TILES_APART = 16  # in size. A fill's plans take long to make, and the smallest never win.
GROUPS = 8, 6, 4  # of lanes along a run, which store whole sectors
TINY_BULK_MIN_BYTES = 160  # evict_first needs a bulk copy, and repays a shorter one


def has_a_fitting_tile(problem: Problem) -> bool:
    """With many operands, or many layouts among them, even the shortest runs make too large a tile."""
    if runs_obstacle(problem):
        return False
    rest = gathered(problem)
    tile = tile_extents(rest, *(RUN_BYTES[0] // side.itemsize for side in leaders(rest)[::-1]))
    held = arena_bytes(lay_out(rest, tile, SECTOR_BYTES).buffers)
    return max(held, prod(tile) * copy_itemsize(problem)) <= 2 * MAX_TILE_BYTES


def run_candidates(problem: Problem, gpu: Gpu, params: TransposeParams) -> list[TransposeParams]:
    """The different tiles that fit, or else the smallest."""
    if runs_obstacle(problem):
        return [params]  # the plan says why
    rest = gathered(problem)
    sides = zip((params.tile_size1, params.tile_size2), leaders(rest)[::-1], strict=True)
    wanted = product(*([given] if given else [run // side.itemsize for run in RUN_BYTES] for given, side in sides))
    runs_of = {tile_extents(rest, *runs): runs for runs in wanted}
    fills = needs_fill(problem)
    most_bytes = MAX_FILLED_TILE_BYTES if fills else MAX_TILE_BYTES
    fitting = [tile for tile in runs_of if _staged_bytes(rest, tile) <= most_bytes] or [min(runs_of, key=prod)]
    if fills:
        least = min(max(map(prod, fitting)), MAX_TILE_BYTES // 2) // MOST_FILLED_TILES_APART
        fitting = [tile for tile in fitting if prod(tile) >= least or _may_grow(problem, params, tile, ELEMENT_CHUNK)]
    kernels = {tile: lay_out(rest, tile, SECTOR_BYTES) for tile in fitting}
    listed = [
        (tile, _completed(problem, gpu, params.filled(lanes_along_free_side=lanes), kernel, *runs_of[tile]))
        for tile, kernel in kernels.items()
        for lanes in _lane_counts(kernel)
    ]
    if not fills:
        return list(dict.fromkeys(one for _, one in listed))
    shaped = []
    for (chunk, rows), (tile, one) in product(sub_tiles(problem, params), dict.fromkeys(listed)):
        one = replace(one, elements_per_chunk=chunk, chunks_per_thread=rows)
        shaped += [one.filled(sub_tile_width=1)] * (prod(tile) >= least)
        if chunk <= ELEMENT_CHUNK < rows and _may_grow(problem, params, tile, rows):
            is_fitting = _staged_bytes(rest, with_free_rows(problem, tile, rows)) <= most_bytes
            shaped += [replace(one, sub_tile_width=rows)] * is_fitting
    return shaped


def _lane_counts(kernel: RunKernel) -> list[int | None]:
    """More than a cache line of lanes along one run meet in the banks. Fewer leave some idle at its end."""
    crowded = [s.vectors for s in kernel.stores if s.group > LINE_VECTORS and kernel.runs_of(s) >= WARP // LINE_VECTORS]
    return [None, min(GROUPS, key=lambda lanes: round_up(crowded[0], lanes))] if crowded else [None]


def _may_grow(problem: Problem, params: TransposeParams, tile: tuple[int, ...], rows: int) -> bool:
    """By an axis for a thread's rows, where some window has tests along each of its own."""
    windows = [operand.window for operand in problem.inputs if operand.window]
    is_tested = all(any(w.tests_along(axis) for w in windows) for axis, extent in enumerate(tile) if extent >= rows)
    return is_tested and not params.sub_tile_width and with_free_rows(problem, tile, rows) != tile


def _completed(
    problem: Problem, gpu: Gpu, params: TransposeParams, kernel: RunKernel, size1: int, size2: int
) -> TransposeParams:
    tile, copied = kernel.tile, [load for load in kernel.loads if not load.is_filled]
    vectors = kernel.most_vectors
    # Four vectors spread a thread's index arithmetic well, but leave a small tile too few threads to hide its gather.
    chunks = min(2 if vectors <= 2 * MAX_THREADS_AT_TWO_VECTORS else 4, vectors // (2 * WARP))
    chunks = max(chunks, ceil_div(vectors, MAX_THREADS_PER_BLOCK))
    is_tiny = problem.moved_bytes <= TINY_SHARE_OF_L2 * gpu.l2_bytes
    least_bulk = TINY_BULK_MIN_BYTES if is_tiny else BULK_MIN_BYTES
    longest = max(copied, key=lambda load: load.runs).vectors * VECTOR_BYTES if copied else 0
    is_bulk = longest >= least_bulk or params.cache_policy not in (None, "normal")
    params = params.filled(use_tma_load=is_bulk)
    # Gathering single bytes, or a dear operation, takes long enough that the memory would idle under a cap.
    is_capped = copy_itemsize(problem) > 1 and max(problem.program.costs, default=0) <= MAX_CHEAP_COST and not is_tiny
    is_capped &= len(copied) == len(kernel.loads)
    return params.filled(
        is_output_smem_transpose=False,
        use_tma_store=False,
        tile_size1=size1,
        tile_size2=size2,
        chunks_per_thread=chunks,
        whole_sectors=True,
        tile_order="output",
        cache_policy=load_policy(params, all_at_once=is_tiny),
        # One more than a tile kernel gets, to cover the gather.
        resident_blocks=resident_blocks(problem, gpu, problem.count_tiles(tile)) + 1 if is_capped else None,
    )


def _staged_bytes(problem: Problem, tile: tuple[int, ...]) -> int:
    return sum(prod(tile[axis] for axis in operand.axes_inside_out) * operand.itemsize for operand in problem.inputs)

"""Sizes the run kernel's tile: lists the legal candidates, prices each, and takes the cheapest."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import product
from math import prod
from typing import NamedTuple

from tma_transpose.heuristics.costs import costs_of, price_of
from tma_transpose.heuristics.memory import MAX_CHEAP_COST, load_policy, resident_blocks
from tma_transpose.heuristics.prices import amounts_of, copy_itemsize
from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.gpu import MAX_THREADS_PER_BLOCK, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import arena_bytes
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.run_plan import lay_out, leaders, runs_obstacle, tile_extents

RUN_BYTES = [2**power for power in range(6, 15)]
MAX_TILE_BYTES = 32 * 1024  # with more, too few blocks fit on an SM to overlap their loads and stores
MAX_THREADS_AT_TWO_VECTORS = 320  # up to tiles of 10 KB, two vectors a thread gain as much as 13 points over four
BULK_MIN_BYTES = 512  # one bulk copy of fewer bytes takes longer than a 16-byte copy from each of many threads
# A tiny tensor is loaded with no cap on blocks, and with evict_first. Past this share of L2 that costs 3 to 7 points.
TINY_SHARE_OF_L2 = 1 / 3
TINY_BULK_MIN_BYTES = 160  # evict_first needs a bulk copy, and repays a shorter one


class Candidate(NamedTuple):
    tile_size1: int
    tile_size2: int
    kernel: RunKernel


def has_a_fitting_tile(problem: Problem) -> bool:
    """With many operands, or many layouts among them, even the shortest runs make too large a tile."""
    if runs_obstacle(problem):
        return False
    tile = tile_extents(problem, *(RUN_BYTES[0] // side.itemsize for side in leaders(problem)[::-1]))
    held = arena_bytes(lay_out(problem, tile, SECTOR_BYTES).buffers)
    return max(held, prod(tile) * copy_itemsize(problem)) <= 2 * MAX_TILE_BYTES


def choose_runs(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    if runs_obstacle(problem):
        return params  # the plan says why
    legal = candidates(problem, params)
    # A class of shapes plans again with its tile given, and that must not be priced.
    size1, size2, kernel = legal[0] if len(legal) == 1 else next(by_price(problem, gpu, legal))[1]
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
    is_capped = copy_itemsize(problem) > 1 and max(problem.program.costs, default=0) <= MAX_CHEAP_COST and not is_tiny
    return params.filled(
        is_output_smem_transpose=False,
        use_tma_store=False,
        tile_size1=size1,
        tile_size2=size2,
        chunks_per_thread=chunks,
        whole_sectors=True,
        cache_policy=load_policy(params, all_at_once=is_tiny),
        # One more than a tile kernel gets, to cover the gather.
        resident_blocks=resident_blocks(problem, gpu, problem.count_tiles(tile)) + 1 if is_capped else None,
    )


def candidates(problem: Problem, params: TransposeParams) -> list[Candidate]:
    """The different tiles that fit, or else the smallest."""
    sides = zip((params.tile_size1, params.tile_size2), leaders(problem)[::-1], strict=True)
    wanted = product(*([given] if given else [run // side.itemsize for run in RUN_BYTES] for given, side in sides))
    runs_of = {tuple(map(int, tile_extents(problem, *runs))): runs for runs in wanted}
    fitting = [tile for tile in runs_of if _staged_bytes(problem, tile) <= MAX_TILE_BYTES] or [min(runs_of, key=prod)]
    return [Candidate(runs_of[tile][0], runs_of[tile][1], lay_out(problem, tile, SECTOR_BYTES)) for tile in fitting]


def by_price(problem: Problem, gpu: Gpu, legal: list[Candidate]) -> Iterator[tuple[float, Candidate]]:
    """The cheapest first. Conflicts only add to a price, so they are counted only for the one in front."""
    costs = costs_of(gpu)

    def entry(place: int, is_whole: bool) -> tuple[float, int, bool]:
        return price_of(amounts_of(problem, gpu, legal[place].kernel, with_conflicts=is_whole), costs), place, is_whole

    heapify(queue := [entry(place, False) for place in range(len(legal))])
    while queue:
        price, place, is_whole = heappop(queue)
        if is_whole:
            yield price, legal[place]
        else:
            heappush(queue, entry(place, True))


def _staged_bytes(problem: Problem, tile: tuple[int, ...]) -> int:
    return sum(prod(tile[axis] for axis in operand.axes_inside_out) * operand.itemsize for operand in problem.inputs)

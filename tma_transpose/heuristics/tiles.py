"""Lists the tiles of a tile kernel, and deals each to threads.

The figures are shares of copy speed on an H100.
"""

from dataclasses import dataclass
from itertools import product
from math import prod

from tma_transpose.heuristics.memory import MAX_CHEAP_COST, is_small, load_policy, resident_blocks
from tma_transpose.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two, round_up
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.gpu import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.sides import is_crossing, is_transpose, map_axes, matrices_of, moves_by_tma
from tma_transpose.planning.tensor_map import MAX_BOX, MAX_MAP_RANK

ROW_BYTES = (512, 256, 128, 64)  # on either side of a tile. Of equal prices, the first has the longer free rows.
MIN_TILE_BYTES = 4096  # read and written. Less does not pay for a block.
MIN_ROWS = 32  # with fewer, a box is too small to pay for its copy, unless all blocks are resident at once
MAX_INPUT_BYTES = 32 * 1024  # for one block, shared among the inputs, so that four or more blocks fit on an SM
MAX_PLAIN_SIDE = 4096  # with no box to limit it, a single axis can fill a tile
THREADS = 256  # 128 are as fast on copies, and slower with arithmetic; 512 gain nothing
SMALL_THREADS = 128  # 16 blocks then fit on an SM, which takes a small tensor in one wave
STREAMED_VECTORS = 2  # for each thread, where nothing is transposed
SWIZZLE_ROWS = 8  # after which its pattern repeats
STREAMING_LANES = 16  # along the free side. They read 16 bytes each, which gains 1 to 2 points on a large tensor.


@dataclass(frozen=True)
class Operands:
    """Those of an arranged problem that span both axes of the tile."""

    whole: list[Operand]
    staged: list[Operand]  # moved by TMA
    free: list[Operand]
    crossing: list[Operand]
    fit_at_once: bool  # in L2, and the staged ones in the SMs' shared memory
    stay_in_registers: bool

    @property
    def widest_free(self) -> int:
        return max(operand.itemsize for operand in self.free)

    @property
    def narrowest_crossing(self) -> int:
        return self.narrowest_staged(self.crossing) or min(operand.itemsize for operand in self.crossing)

    @property
    def stages_free_side(self) -> bool:
        return any(operand in self.staged for operand in self.free)

    def narrowest_staged(self, operands: list[Operand]) -> int:
        return min((operand.itemsize for operand in operands if operand in self.staged), default=0)

    def element_bytes(self, *, is_output: bool) -> int:
        return sum(operand.itemsize for operand in self.whole if operand.is_output == is_output)


def stays_in_registers(problem: Problem) -> bool:
    """Whether it transposes nothing, and no run kernel competes. Small blocks then gain 1 to 3 points.

    A run kernel gathers anew for each output, which loses up to 12 points where all have whole vectors in rows of more
    than two sectors, and in matrices that fill a block. With windows the blocks are small too, and the price decides.
    """
    if is_transpose(problem):
        return False
    axis, *outer = problem.outputs[0].axes_inside_out
    tiled = [operand for operand in problem.operands if operand.is_tiled]
    length, chunk = problem.sizes[axis], VECTOR_BYTES // max(operand.itemsize for operand in tiled)
    return any(operand.window for operand in problem.inputs) or (
        len(problem.outputs) > 1
        and length % chunk == 0
        and length * prod(problem.sizes[other] for other in outer[:1]) >= SMALL_THREADS * chunk
        and all(o.widest_vector(axis) >= chunk and length * o.itemsize > 2 * SECTOR_BYTES for o in tiled)
    )


def tile_candidates(problem: Problem, gpu: Gpu, params: TransposeParams) -> list[TransposeParams]:
    """`problem` is arranged: its last two axes are the swizzled side and the free side."""
    whole = matrices_of(problem)
    free = [operand for operand in whole if not is_crossing(operand)] or whole
    staged = [operand for operand in whole if moves_by_tma(problem, operand, params, gpu)]
    crossing = [operand for operand in whole if is_crossing(operand)] or free
    operands = Operands(whole, staged, free, crossing, _fit_at_once(problem, gpu, staged), stays_in_registers(problem))
    tiles = dict.fromkeys(_fitted(problem, gpu, params, operands, *tile) for tile in _wanted_tiles(problem, operands))
    return list(dict.fromkeys(_completed(problem, gpu, params, operands, *tile) for tile in tiles))


def _completed(
    problem: Problem, gpu: Gpu, params: TransposeParams, operands: Operands, tile1: int, tile2: int
) -> TransposeParams:
    params = _special_sub_tile(problem, params, operands, tile1, tile2)
    params = _deal_to_threads(problem, params, operands, tile1, tile2)
    # Blocks that follow the output are up to 5 points faster, unless another output lies the inputs' way.
    follows_input = params.is_output_smem_transpose and any(operand.is_output for operand in operands.free)
    return params.filled(
        tile_order="input" if follows_input else "output",
        resident_blocks=_resident_blocks(problem, gpu, params, operands),
        cache_policy=load_policy(params, all_at_once=operands.fit_at_once),
    )


def _fit_at_once(problem: Problem, gpu: Gpu, staged: list[Operand]) -> bool:
    """A second wave of blocks tuned for a single one costs up to 13 points."""
    *batch, swizzled, free = problem.sizes
    held = sum(round_up(swizzled * operand.itemsize, LINE_BYTES) for operand in staged) * free * prod(batch)
    blocks = gpu.threads_per_sm // SMALL_THREADS
    return is_small(problem, gpu) and held <= gpu.multiprocessors * blocks * gpu.shared_bytes_to_admit(blocks)


def _wanted_tiles(problem: Problem, operands: Operands) -> list[tuple[int, int]]:
    """Elements along the free side and along the swizzled side."""
    if not is_transpose(problem):
        light = SMALL_THREADS * ceil_div(STREAMED_VECTORS, len(problem.outputs))
        vectors = light if operands.stay_in_registers else THREADS * STREAMED_VECTORS
        return [(vectors * VECTOR_BYTES // operands.widest_free, 1)]
    widest, narrowest = operands.widest_free, operands.narrowest_crossing
    if not (operands.staged or operands.fit_at_once):
        # With no box, long loads matter most, and more sub-tiles for a thread take more registers: 2 to 6 points.
        width = gcd(problem.sizes[-2], VECTOR_BYTES // narrowest)
        return [(MIN_ROWS, min(2 * WARP * width, max(ROW_BYTES) // narrowest))]
    rows = 0 if operands.fit_at_once else MIN_ROWS
    least1 = max(rows * widest, LINE_BYTES * operands.stages_free_side)  # in shared memory, less would share banks
    least2 = min(rows * narrowest, LINE_BYTES)
    tiles = [(a // widest, b // narrowest) for a, b in product(ROW_BYTES, repeat=2) if a >= least1 and b >= least2]
    element = operands.element_bytes(is_output=False) + operands.element_bytes(is_output=True)
    return [tile for tile in tiles if prod(tile) * element >= MIN_TILE_BYTES] or tiles[:1]


def _fitted(
    problem: Problem, gpu: Gpu, params: TransposeParams, operands: Operands, tile1: int, tile2: int
) -> tuple[int, int]:
    """Within the tensor, the inputs' budget, shared memory and the box's limit, and never zero."""
    swizzled_size, free_size = problem.sizes[-2:]
    narrowest, staged = operands.narrowest_crossing, operands.staged
    longest = MAX_BOX if staged else MAX_PLAIN_SIDE
    elements = MAX_INPUT_BYTES // max(operands.element_bytes(is_output=False), 1)
    if staged:  # two blocks have to fit, so that one loads while the other stores
        elements = min(elements, gpu.shared_bytes_to_admit(2) // sum(operand.itemsize for operand in staged))
    wanted = min(tile1 * tile2, floor_power_of_two(elements))

    tile2 = min(tile2, ceil_power_of_two(swizzled_size), max(wanted // MIN_ROWS, LINE_BYTES // narrowest))
    tile2 = params.tile_size2 or max(tile2, VECTOR_BYTES // narrowest if staged else 1)
    # What a narrow tensor takes from one side goes to the other.
    tile1 = min(floor_power_of_two(wanted // tile2), longest, ceil_power_of_two(free_size))
    if staged:
        tile1 = max(tile1, SWIZZLE_ROWS, VECTOR_BYTES // operands.narrowest_staged(staged))
    tile1 = params.tile_size1 or max(tile1, (params.elements_per_chunk or 1) * (params.lanes_along_free_side or 1))
    if params.tile_size2 is None:
        tile2 = max(tile2, min(floor_power_of_two(wanted // tile1), ceil_power_of_two(swizzled_size), longest))
    return tile1, tile2


def _special_sub_tile(
    problem: Problem, params: TransposeParams, operands: Operands, tile1: int, tile2: int
) -> TransposeParams:
    """Three cases that `_deal_to_threads` would serve worse. A caller who shapes the sub-tile gets none."""
    if params.given().keys() & {"elements_per_chunk", "sub_tile_width", "chunks_per_thread"}:
        return params
    if not is_transpose(problem):
        # Windows leave an SM little time, and two rows share most of their indices: 10 points on an H200.
        has_room = tile1 * operands.widest_free >= LINE_BYTES and tile2 >= SWIZZLE_ROWS
        is_paired = has_room and any(operand.window for operand in problem.inputs)
        return params.filled(sub_tile_width=gcd(problem.sizes[-2], 2) if is_paired else 1)
    if _streams(problem, params, operands, tile1, tile2):
        params = params.filled(lanes_along_free_side=STREAMING_LANES)
    # A full tensor map has no axis left to interleave rows, so lanes take neighbouring ones. Plain accesses of a single
    # element would cost more than the conflicts do.
    is_map_full = any(o in operands.staged and len(map_axes(o)) == MAX_MAP_RANK for o in operands.crossing)
    return params.filled(elements_per_chunk=1) if is_map_full and operands.stages_free_side else params


def _deal_to_threads(
    problem: Problem, params: TransposeParams, operands: Operands, tile1: int, tile2: int
) -> TransposeParams:
    # Interleaved rows are free of bank conflicts when eight lanes lie along the free side, so they come before width.
    most = tile1 // (params.lanes_along_free_side or (SWIZZLE_ROWS if operands.staged else 1))
    chunk = params.elements_per_chunk or gcd(problem.sizes[-1], VECTOR_BYTES // operands.widest_free, tile1, most)
    # A warp covers a cache line of the free side: in shared memory that is each bank once.
    line = LINE_BYTES // (operands.narrowest_staged(operands.free) or operands.widest_free)
    lanes = gcd(WARP, max(line // chunk, WARP // gcd(WARP, tile2), 1), max(tile1 // chunk, 1))
    plain_crossing = [operand for operand in operands.whole if is_crossing(operand) and operand not in operands.staged]
    if any(operand.is_output for operand in plain_crossing):
        lanes = min(lanes, max(SWIZZLE_ROWS, WARP // gcd(WARP, tile2)))  # or each lane would store to another sector
    lanes = params.lanes_along_free_side or lanes
    if params.tile_size2 is None:
        tile2 = max(tile2, WARP // lanes * (params.sub_tile_width or 1))

    # Eight rows fill the swizzle's pattern. More lanes than that along the free side need 16-byte accesses, whose
    # phases are eight lanes each, to stay off each other's banks; so do plain ones, to fill their sectors.
    access = 4 if lanes <= SWIZZLE_ROWS and operands.staged and not plain_crossing else VECTOR_BYTES
    width = gcd(problem.sizes[-2], max(access // operands.narrowest_crossing, 1), max(tile2 * lanes // WARP, 1))
    width = params.sub_tile_width or width
    warps = max(tile1 * tile2 // (chunk * width * WARP), 1)
    threads = SMALL_THREADS if (operands.staged and operands.fit_at_once) or operands.stay_in_registers else THREADS
    return params.filled(
        tile_size1=tile1,
        tile_size2=tile2,
        elements_per_chunk=chunk,
        sub_tile_width=width,
        lanes_along_free_side=lanes,
        chunks_per_thread=width * warps // gcd(warps, threads // WARP),
    )


def _streams(problem: Problem, params: TransposeParams, operands: Operands, tile1: int, tile2: int) -> bool:
    """Whether waves of full-width tiles pass through shared memory, all of them swizzled inputs of one element size."""
    if (
        operands.fit_at_once
        or params.use_tma_store
        or not params.interleave_rows
        or operands.staged != operands.crossing
    ):
        return False
    itemsize, (swizzled, free) = operands.narrowest_crossing, problem.sizes[-2:]
    has_whole_vectors = gcd(swizzled * itemsize, free * operands.widest_free) % VECTOR_BYTES == 0
    is_uniform = all(operand.itemsize == itemsize for operand in operands.staged)
    return has_whole_vectors and is_uniform and tile1 % MIN_ROWS == 0 and tile2 * itemsize % LINE_BYTES == 0


def _resident_blocks(problem: Problem, gpu: Gpu, params: TransposeParams, operands: Operands) -> int | None:
    """A block that waits for a TMA store, or for plain loads, has too little in flight to be capped."""
    is_staged = all(operand in operands.staged for operand in operands.whole if not operand.is_output)
    is_cheap = max(problem.program.costs, default=0) <= MAX_CHEAP_COST
    if not (params.use_tma_load and is_staged and is_cheap) or params.use_tma_store or operands.fit_at_once:
        return None
    given = params.given()
    return resident_blocks(problem, gpu, problem.count_tiles((given["tile_size2"], given["tile_size1"])))

"""Sizes the tile of a tile kernel, and deals it to threads.

The figures are shares of copy speed on an H100, from the sweeps that docs/performance.md describes.
"""

from dataclasses import dataclass
from math import prod

from tma_transpose.heuristics.memory import MAX_CHEAP_COST, is_small, load_policy, resident_blocks
from tma_transpose.ir.integers import ceil_power_of_two, floor_power_of_two, round_up
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.gpu import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.sides import is_crossing, is_transpose, map_axes, moves_by_tma
from tma_transpose.planning.tensor_map import MAX_BOX, MAX_MAP_RANK

# DRAM serves 256-byte reads 2 to 3 points faster than 128-byte ones. Stores can be shorter, since neighbouring blocks
# follow the output and L2 joins their rows.
INPUT_ROW_BYTES = 256
OUTPUT_ROW_BYTES = 64
MIN_ROWS = 32  # with fewer, a TMA tile is too small to pay for its block
WIDE_ELEMENT_ROWS = 64  # from 4 bytes an element, up to 1 point over MIN_ROWS
MAX_INPUT_BYTES = 32 * 1024  # for one block, shared among the inputs, so that four or more blocks fit on an SM
MAX_PLAIN_SIDE = 4096  # with no box to limit it, a single axis can fill a tile
THREADS = 256  # 128 are as fast on copies, and slower with arithmetic; 512 gain nothing
SMALL_THREADS = 128  # 16 blocks then fit on an SM, which takes a small tensor in one wave
STREAMED_VECTORS = 2  # of each tensor for each thread, where nothing is transposed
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


def choose_tiles(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    """`problem` is arranged: its last two axes are the swizzled side and the free side."""
    whole = [operand for operand in problem.operands if all(operand.strides[-2:]) and operand.role != "mask"]
    free = [operand for operand in whole if not is_crossing(operand)] or whole
    staged = [operand for operand in whole if moves_by_tma(problem, operand, params, gpu)]
    crossing = [operand for operand in whole if is_crossing(operand)] or free
    operands = Operands(whole, staged, free, crossing, _fit_at_once(problem, gpu, staged))
    tile1, tile2 = _fitted(problem, gpu, params, operands, *_wanted_tile(problem, gpu, params, operands))
    params = _special_sub_tile(problem, params, operands, tile1, tile2)
    params = _deal_to_threads(problem, params, operands, tile1, tile2)
    # Blocks that follow the output are up to 5 points faster, unless another output lies the inputs' way.
    follows_input = params.is_output_smem_transpose and any(operand.is_output for operand in free)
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


def _wanted_tile(problem: Problem, gpu: Gpu, params: TransposeParams, operands: Operands) -> tuple[int, int]:
    """Elements along the free side and along the swizzled side."""
    widest, narrowest = operands.widest_free, operands.narrowest_crossing
    line, long_row = LINE_BYTES // narrowest, INPUT_ROW_BYTES // widest
    if not operands.staged:
        if not is_transpose(problem):
            return THREADS * STREAMED_VECTORS * VECTOR_BYTES // widest, 1
        if operands.fit_at_once:
            return max(LINE_BYTES // widest, 2 * MIN_ROWS), line
        # One sub-tile for each thread, as wide as the input's alignment allows.
        width = gcd(problem.sizes[-2], VECTOR_BYTES // narrowest)
        return MIN_ROWS, min(2 * WARP * width, 2 * INPUT_ROW_BYTES // narrowest)
    if params.is_output_smem_transpose:  # the free side is the inputs'
        if operands.fit_at_once:
            return _one_wave(problem, gpu, [LINE_BYTES // widest, line // 2], growing=(0, 1))
        rows = max(OUTPUT_ROW_BYTES // narrowest, MIN_ROWS) if params.use_tma_load else line
        return INPUT_ROW_BYTES // min(operand.itemsize for operand in operands.free), rows
    if not _starts_on(problem.outputs, SECTOR_BYTES):
        return long_row, line  # each end of an output's row cuts a sector, so the rows are long
    # In shared memory, rows shorter than a line would share banks.
    rows = max((LINE_BYTES if operands.stages_free_side else OUTPUT_ROW_BYTES) // widest, MIN_ROWS)
    if operands.fit_at_once:
        return _one_wave(problem, gpu, [rows, line], growing=(1, 1))
    if operands.element_bytes(is_output=True) > operands.element_bytes(is_output=False):
        return long_row, INPUT_ROW_BYTES // narrowest  # stores are most of the traffic: 3 points
    if not _starts_on(operands.crossing, LINE_BYTES) and not operands.stages_free_side:
        return rows, 2 * INPUT_ROW_BYTES // narrowest  # both ends of a row share a line with other tiles: 1 point
    return max(rows, WIDE_ELEMENT_ROWS) if widest >= 4 else rows, INPUT_ROW_BYTES // narrowest


def _one_wave(problem: Problem, gpu: Gpu, tile: list[int], growing: tuple[int, ...]) -> tuple[int, int]:
    """Doubles those sides in turn until every block is resident at once: up to 8 points over a second wave."""
    for side in growing:
        if problem.count_tiles(tile[::-1]) > gpu.multiprocessors * gpu.threads_per_sm // SMALL_THREADS:
            tile[side] *= 2
    return tile[0], tile[1]


def _starts_on(operands: list[Operand], unit: int) -> bool:
    """Whether all their rows do, given an aligned first one."""
    return all(stride == 1 or stride * o.itemsize % unit == 0 for o in operands for stride in o.strides)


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
        return params.filled(sub_tile_width=1)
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
    threads = SMALL_THREADS if operands.staged and operands.fit_at_once else THREADS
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

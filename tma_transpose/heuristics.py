"""Problem + GPU -> TransposeParams. Whatever the caller has set is kept, and the rest follows from it."""

from dataclasses import replace
from math import gcd, prod

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.planning.gpu import LINE_BYTES, VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.integers import ceil_power_of_two, floor_power_of_two
from tma_transpose.planning.params import Method, TransposeParams
from tma_transpose.planning.problem import Operand, Problem
from tma_transpose.planning.run_plan import runs_obstacle, tile_extents
from tma_transpose.planning.sides import (
    arranged,
    is_crossing,
    is_transpose,
    layout_groups,
    moves_by_tma,
    tma_obstacle,
    transposing_operands,
)
from tma_transpose.planning.tensor_map import MAX_BOX

__all__ = ["choose_params", "is_output_smem_transpose"]

BYTES_IN_FLIGHT_PER_SM = 48 * 1024
BLOCKS_PER_SM = 6
THREADS = 256
RUN_TILE_BYTES = 16 * 1024
RUNS_MIN_BYTES = 1_000_000
SWIZZLE_ROWS = 8

TMA_FIELDS = ("is_output_smem_transpose", "use_tma_store", "interleave_rows")
SUB_TILE_FIELDS = ("elements_per_chunk", "sub_tile_width", "lanes_along_free_side")


def is_output_smem_transpose(problem: Problem) -> bool:
    """The count rule: the smaller group of operands crosses swizzled shared memory.

    Where all inputs have one layout and all outputs the other, that is `n_inputs > n_outputs`.
    """
    return layout_groups(problem)[0].outputs > 0


def choose_params(problem: Problem, gpu: Gpu, given: TransposeParams | None = None) -> TransposeParams:
    if not problem.inputs:
        raise Unsupported("it has no tensor inputs")
    params = given or TransposeParams()
    if params.method is None:
        params = replace(params, method=_choose_method(problem, gpu, params))
    _refuse_idle_fields(params)
    params = params.filled(tile_order="output", cache_policy="normal", store_cache_policy="normal")
    if params.method == "runs":
        return _choose_runs(problem, params)
    if params.method == "tma":
        params = _choose_sides(problem, gpu, params)
    else:
        params = params.filled(is_output_smem_transpose=False, use_tma_load=False, use_tma_store=False)
    return _choose_tiles(arranged(problem, params), gpu, params)


def _choose_method(problem: Problem, gpu: Gpu, params: TransposeParams) -> Method:
    given = params.given().keys()
    if given & {*TMA_FIELDS, "use_tma_load"}:
        return "tma"
    if "whole_sectors" in given:
        return "runs"
    may_use_runs = runs_obstacle(problem) is None and not given & set(SUB_TILE_FIELDS)
    if may_use_runs and problem.moved_bytes >= RUNS_MIN_BYTES and not _fills_tma_tiles(problem, gpu):
        return "runs"
    return "tma" if is_transpose(problem) and _workable_modes(problem, gpu) else "registers"


def _fills_tma_tiles(problem: Problem, gpu: Gpu) -> bool:
    """Whether TMA can address both sides, and their rows fill most of a cache line."""
    if not is_transpose(problem):
        return False
    tiled = arranged(problem, TransposeParams(method="registers"))
    is_addressable = not any(tma_obstacle(tiled, operand, gpu) for operand in tiled.operands)
    return is_addressable and min(tiled.sizes[-2:]) * tiled.operands[0].itemsize >= LINE_BYTES


def _workable_modes(problem: Problem, gpu: Gpu) -> list[bool]:
    """The values of is_output_smem_transpose whose side TMA can address, the count rule's first."""
    modes = []
    for mode in (rule := is_output_smem_transpose(problem), not rule):
        if mode or any(group.inputs for group in layout_groups(problem)):
            params = TransposeParams(is_output_smem_transpose=mode)
            tiled = arranged(problem, params)
            if any(tma_obstacle(tiled, operand, gpu) is None for operand in transposing_operands(tiled, params)):
                modes.append(mode)
    return modes


def _refuse_idle_fields(params: TransposeParams) -> None:
    """A field that a method ignores would let a caller believe in a kernel that never runs."""
    idle = {
        "tma": ("whole_sectors",),
        "registers": (*TMA_FIELDS, "use_tma_load", "whole_sectors"),
        "runs": (*TMA_FIELDS, *SUB_TILE_FIELDS),
    }[str(params.method)]
    if named := [f"{name}={value}" for name in idle if (value := getattr(params, name))]:
        raise InvalidParams(f"method={params.method!r} has no use for {', '.join(named)}. Drop one or the other.")


def _choose_sides(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    if not is_transpose(problem):
        raise InvalidParams("method='tma' needs a transpose, and all the tiled tensors have the same innermost axis.")
    if params.use_tma_load is False:
        params = params.filled(is_output_smem_transpose=True)
    elif params.use_tma_store is False:
        params = params.filled(is_output_smem_transpose=False)
    params = params.filled(
        is_output_smem_transpose=[*_workable_modes(problem, gpu), is_output_smem_transpose(problem)][0]
    )
    tiled = arranged(problem, params)
    can_load = any(tma_obstacle(tiled, operand, gpu) is None for operand in tiled.inputs)
    mode = params.is_output_smem_transpose
    return params.filled(use_tma_load=can_load or not mode, use_tma_store=mode, interleave_rows=True)


def _choose_tiles(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    """`problem` is arranged: its last two axes are the swizzled side and the free side."""
    swizzled_size, free_size = problem.sizes[-2:]
    whole = [operand for operand in problem.operands if all(operand.strides[-2:])]
    staged = [operand for operand in whole if moves_by_tma(problem, operand, params, gpu)]
    free = [operand for operand in whole if not is_crossing(operand)] or whole
    crossing = [operand for operand in whole if is_crossing(operand)] or free
    widest, narrowest = _itemsizes(free)[-1], _itemsizes([o for o in crossing if o in staged] or crossing)[0]

    # The swizzled side is one cache line wide, unless the tensor is narrower.
    tile2 = min(LINE_BYTES // narrowest, ceil_power_of_two(swizzled_size))
    tile2 = params.tile_size2 or max(tile2, VECTOR_BYTES // narrowest if staged else 1)
    chunk = gcd(free_size, VECTOR_BYTES // widest, params.tile_size1 or 0)
    chunk = params.elements_per_chunk or chunk
    # A warp covers a cache line of the free side: in shared memory that is each bank once.
    line = LINE_BYTES // (_itemsizes([o for o in free if o in staged]) or [widest])[0]
    tile1 = params.tile_size1 or _free_tile(problem, gpu, params, staged, tile2, max(line, chunk))
    lanes = gcd(WARP, max(line // chunk, WARP // gcd(WARP, tile2), 1), max(tile1 // chunk, 1))
    lanes = params.lanes_along_free_side or lanes
    if params.tile_size2 is None:
        tile2 = max(tile2, WARP // lanes * (params.sub_tile_width or 1))

    # Eight rows fill the swizzle's pattern. More lanes than that along the free side need 16-byte accesses, whose
    # phases are eight lanes each, to stay off each other's banks; so do plain loads, to fill their sectors.
    access = 4 if lanes <= SWIZZLE_ROWS and staged else VECTOR_BYTES
    width = gcd(swizzled_size, max(access // narrowest, 1), max(tile2 * lanes // WARP, 1))
    width = params.sub_tile_width or width
    warps = max(tile1 * tile2 // (chunk * width * WARP), 1)
    in_flight = tile1 * tile2 * sum(operand.itemsize for operand in whole if not operand.is_output)
    is_staged = all(operand in staged for operand in whole if not operand.is_output)
    return params.filled(
        tile_size1=tile1,
        tile_size2=tile2,
        elements_per_chunk=chunk,
        sub_tile_width=width,
        lanes_along_free_side=lanes,
        chunks_per_thread=width * warps // gcd(warps, THREADS // WARP),
        resident_blocks=max(BYTES_IN_FLIGHT_PER_SM // max(in_flight, 1), 4) if staged and is_staged else None,
    )


def _free_tile(
    problem: Problem, gpu: Gpu, params: TransposeParams, staged: list[Operand], tile2: int, line: int
) -> int:
    """One block's share of the bytes in flight, divided among the inputs."""
    row = tile2 * max(sum(operand.itemsize for operand in problem.inputs if operand.is_tiled), 1)
    tile = max(floor_power_of_two(BYTES_IN_FLIGHT_PER_SM // BLOCKS_PER_SM // row), line)
    tile = min(tile, MAX_BOX, ceil_power_of_two(problem.sizes[-1]))
    if staged:
        # Two blocks have to fit, so that one loads while the other stores.
        room = gpu.shared_bytes_to_admit(2) // (tile2 * sum(operand.itemsize for operand in staged))
        tile = max(min(tile, floor_power_of_two(room)), SWIZZLE_ROWS, VECTOR_BYTES // _itemsizes(staged)[0])
    return max(tile, (params.elements_per_chunk or 1) * (params.lanes_along_free_side or 1))


def _itemsizes(operands: list[Operand]) -> list[int]:
    return sorted(operand.itemsize for operand in operands)


def _choose_runs(problem: Problem, params: TransposeParams) -> TransposeParams:
    if runs_obstacle(problem):
        return params  # the plan says why
    itemsize = problem.operands[0].itemsize
    runs = [params.tile_size1 or 32 // itemsize, params.tile_size2 or 32 // itemsize]
    # Double each side in turn, the output's first, while the tile stays within its budget.
    for side in [side for side, fixed in enumerate((params.tile_size1, params.tile_size2)) if not fixed] * 10:
        longer = [run * 2 if place == side else run for place, run in enumerate(runs)]
        if prod(tile_extents(problem, *longer)) * itemsize <= RUN_TILE_BYTES:
            runs = longer
    vectors = prod(tile_extents(problem, *runs)) * itemsize // VECTOR_BYTES
    return params.filled(
        is_output_smem_transpose=False,
        use_tma_load=params.cache_policy != "normal",
        use_tma_store=False,
        tile_size1=runs[0],
        tile_size2=runs[1],
        chunks_per_thread=max(vectors // THREADS, 4),
        whole_sectors=True,
    )

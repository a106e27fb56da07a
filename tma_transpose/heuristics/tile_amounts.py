"""How much of each cost a tile kernel has. costs.py says what each is."""

from collections import defaultdict
from math import ceil, prod

from tma_transpose.heuristics.pace import FREE_SHARE, LANES_PER_CYCLE, Pace, conflicts_beyond_share, run_length
from tma_transpose.ir.problem import Operand
from tma_transpose.planning.gpu import LINE_BYTES, SECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_plan import run_rank, starts_aligned
from tma_transpose.planning.tile_kernel import TileKernel

# Instructions, roughly: for a thread to find its tile and a sub-tile, and for an access and each test of its window.
START, STEP, SHARED_ACCESS, PLAIN_ACCESS, TEST = 40, 6, 1.5, 3, 3
PAGE_ROW_BYTES = 256  # DRAM serves such reads 2 to 3 points faster than 128-byte ones
FULL_TILE_ELEMENTS = 4096  # of all inputs together
THREAD_BYTES = 64  # read and written: two vectors each way
BROADCAST_SHARE = 0.3  # of a row's cost, where L2 has it from an earlier matrix of the batch
# What an SM does each cycle while the memory is still the limit: rows of boxes, sectors stored, and loads of a warp.
FREE_BOX_ROWS, FREE_SECTORS, FREE_LOADS = 0.1, 0.1, 0.05
LOADS_AT_ONCE = 4  # of a thread. Further ones wait their turn.


def tile_amounts(plan: Plan, kernel: TileKernel, *, with_conflicts: bool) -> dict[str, float]:
    pace, problem, elements = Pace(plan), plan.problem, prod(kernel.tile)
    used = prod(problem.sizes) / prod(plan.grid)
    tile_bytes = elements * problem.moved_bytes / prod(problem.sizes)
    staged = [move for move in kernel.moves if move.by_tma]
    pairs = zip(problem.operands, kernel.moves, strict=True)
    plain = [(o, move) for o, move in pairs if not move.by_tma and not move.is_amax and o.inner_axis is not None]
    loads = used * sum(_accesses(kernel, move) for _, move in plain if not move.is_output)
    sectors = used * sum(_accesses(kernel, m) * _sectors(plan, kernel, o, m) for o, m in plain if m.is_output) / WARP
    instructions = (
        kernel.threads * (START + STEP * kernel.steps)
        + (elements if staged else used) * (pace.arithmetic + 0.5)  # a box is computed whole
        + elements * sum(_accesses(kernel, move) * SHARED_ACCESS for move in staged)
        + used * sum(_accesses(kernel, move) * (PLAIN_ACCESS + TEST * move.tests) for _, move in plain)
    )
    issue, queued_loads = pace.busy(instructions / LANES_PER_CYCLE), max(loads / kernel.threads - LOADS_AT_ONCE, 0)
    registers = 32 + (0 if staged else ceil(tile_bytes / 8 / kernel.threads))
    has_waves = pace.blocks_per_sm > plan.gpu.resident_blocks(kernel.threads, plan.shared_bytes, min(registers, 255))
    box_rows = sum(kernel.tile_bytes(move) / kernel.row_bytes(move) for move in staged)
    loaded = elements * sum(operand.is_tiled for operand in problem.inputs)
    has_windows = any(operand.window and operand.is_tiled for operand in problem.inputs)
    return _rows(plan, kernel, pace) | {
        "registers": pace.streaming * (not staged or has_windows),
        "loads_across_a_box": pace.streaming * bool(staged) * any(m.is_crossing and not m.is_output for _, m in plain),
        "tma_store": pace.microsecond * bool(plan.params.use_tma_store),
        "box_row": max(pace.busy(box_rows) - FREE_BOX_ROWS, 0),
        "conflict": pace.streaming * conflicts_beyond_share(plan, tile_bytes) if with_conflicts else 0,
        "plain_store": max(pace.busy(sectors) - FREE_SECTORS, 0),
        "plain_load": max(pace.busy(loads / WARP) - FREE_LOADS, 0),
        "queued_load": queued_loads * pace.microsecond,
        "queued_load_issue": queued_loads * issue,
        "issue": max(issue - FREE_SHARE, 0),
        "idle_issue": issue * (elements / used - 1),
        "thread": pace.arithmetic * elements / kernel.threads / pace.cycles,
        "thin_thread": pace.streaming * max(1 - tile_bytes / kernel.threads / THREAD_BYTES, 0) / (1 + pace.arithmetic),
        "thin_tile": pace.in_dram * max(1 - loaded / FULL_TILE_ELEMENTS, 0) / (1 + pace.arithmetic),
        "held_byte": pace.in_dram * tile_bytes,
        "small_held_byte": pace.in_l2 * tile_bytes,
        "small_second_wave": bool(pace.in_l2) * has_waves * pace.microsecond,
        "drain": pace.streaming / pace.blocks_per_sm,
    }


def _rows(plan: Plan, kernel: TileKernel, pace: Pace) -> dict[str, float]:
    problem, tile = plan.problem, kernel.tile
    amounts: dict[str, float] = defaultdict(float)
    mostly_stores = 2 * sum(map(problem.bytes_of, problem.outputs)) > problem.moved_bytes
    for operand, move in zip(problem.operands, kernel.moves, strict=True):
        if operand.role != "values" or not all(operand.strides[-2:]):
            continue
        row_bytes, rank = run_length(plan, operand, tile) * operand.itemsize, run_rank(problem, operand, tile)
        share = operand.itemsize * prod(problem.sizes) / problem.moved_bytes
        rows = 2 * share / row_bytes * (1 if operand.is_tiled else BROADCAST_SHARE)
        shortfall = max(1 - row_bytes / PAGE_ROW_BYTES, 0)
        cuts_lines, cuts_sectors = (
            move.vector == 1 if operand.window else not starts_aligned(problem, operand, tile, rank, unit)
            for unit in (LINE_BYTES, SECTOR_BYTES)
        )
        if operand.is_output:
            amounts["cut_row"] += pace.streaming * rows * cuts_sectors
            amounts["cut_box"] += pace.in_dram * share * cuts_sectors * (move.by_tma and not plan.params.use_tma_load)
            amounts["short_store"] += pace.in_dram * share * shortfall * mostly_stores
        else:
            amounts["short_row"] += pace.in_dram * share * shortfall
            amounts["split_row"] += pace.in_dram * rows * cuts_lines
            amounts["odd_row"] += pace.in_dram * share * cuts_sectors / row_bytes**0.5
            amounts["small_row"] += pace.in_l2 * rows
    return amounts


def _accesses(kernel: TileKernel, move: Move) -> float:
    """For each element of the tile. A thread reads what is broadcast once for its sub-tile."""
    repeats = (1 if move.has_swizzled_axis else kernel.width) * (1 if move.has_free_axis else kernel.chunk)
    return 1 / repeats / (move.uncut[1] if move.role == "mask" and move.has_free_axis else move.vector)


def _sectors(plan: Plan, kernel: TileKernel, output: Operand, move: Move) -> float:
    """Those that one store of a warp touches. Each goes to L2 on its own."""
    lanes, held = (kernel.lanes_swizzled, kernel.width) if move.is_crossing else (kernel.lanes_free, kernel.chunk)
    is_cut = not starts_aligned(plan.problem, output, kernel.tile, 1, SECTOR_BYTES)
    return WARP / lanes * (max(lanes * held * move.itemsize / SECTOR_BYTES, 1) + 0.8 * is_cut)

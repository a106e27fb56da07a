"""How much of each cost a run kernel has. costs.py says what each is."""

from collections import defaultdict
from math import prod
from operator import add

from tma_transpose.heuristics.fills import fill_instructions, fill_wavefronts, passes_of
from tma_transpose.heuristics.memory import copy_itemsize
from tma_transpose.heuristics.pace import (
    FREE_SHARE,
    LANES_PER_CYCLE,
    Pace,
    conflicts_beyond_share,
    instructions_of,
    run_length,
)
from tma_transpose.planning.division import gathered
from tma_transpose.planning.folding import folded
from tma_transpose.planning.gpu import LINE_BYTES
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.run_plan import run_rank, starts_aligned

# Instructions, roughly: for a thread to find its tile, and to find a vector to load, one to store, or a cut element.
START, LOAD, STORE, CUT = 60, 25, 30, 40
FILLED_TILE = 2  # its bytes wait in registers too, of which an SM has fewer to spare


def run_amounts(plan: Plan, kernel: RunKernel, *, with_conflicts: bool) -> dict[str, float]:
    pace, tile, itemsize = Pace(plan), kernel.tile, copy_itemsize(plan.problem)
    tile_bytes, used_bytes = prod(tile) * itemsize, plan.problem.moved_bytes / 2 / plan.problem.count_tiles(tile)
    halo = (prod(map(add, tile, kernel.halo)) / prod(tile) - 1) / itemsize
    fill = kernel.fill
    filled = folded(plan.problem, fill.folded) if fill else plan.problem
    loads = fill_wavefronts(filled, fill) if fill and with_conflicts else 0
    of_bytes = _runs_for_each_byte(plan, kernel, is_small=bool(pace.in_l2)) | {
        "block": 1 / used_bytes,
        "tile_byte": tile_bytes * (FILLED_TILE if fill else 1),
        "idle_thread": (tile_bytes / used_bytes - 1) / itemsize,
        "halo": halo / itemsize,
        "last_wave": 1 / pace.blocks_per_sm,
        "conflict": conflicts_beyond_share(plan, 2 * tile_bytes, loads) if with_conflicts else 0,
    }
    filling = fill_instructions(filled, fill) if fill else 0
    block_cycles = (_instructions(kernel, instructions_of(kernel.program)) + filling) / LANES_PER_CYCLE
    return {name: amount * pace.streaming for name, amount in of_bytes.items()} | {
        "gather": pace.in_dram * (2 * passes_of(filled, fill) - 1 if fill else 1),
        "small_kept_input": pace.in_l2 * (kernel.cache_policy != "evict_first"),
        "small_bulk_copy": bool(pace.in_l2) * kernel.bulk * pace.busy(sum(load.runs for load in kernel.loads)),
        "gather_issue": max(pace.busy(block_cycles) - FREE_SHARE, 0),
        "gather_block": block_cycles / pace.cycles,
        "gather_busy": pace.busy(block_cycles) * pace.in_dram,
        "gather_thread": bool(pace.in_l2) * pace.arithmetic * prod(tile) / kernel.threads / pace.cycles,
    }


def _runs_for_each_byte(plan: Plan, kernel: RunKernel, *, is_small: bool) -> dict[str, float]:
    problem, tile, itemsize = gathered(plan.problem), kernel.tile, copy_itemsize(plan.problem)
    amounts: dict[str, float] = defaultdict(float)
    for operand in (operand for operand in problem.inputs if any(operand.strides)):
        starts_on_lines = starts_aligned(problem, operand, tile, run_rank(problem, operand, tile), LINE_BYTES)
        share = prod(tile[axis] for axis in operand.axes_inside_out) / prod(tile)
        runs = share / run_length(plan, operand, tile) / itemsize
        amounts["load" if starts_on_lines and not is_small else "split_load"] += runs
    for operand, store in zip(problem.outputs, kernel.stores, strict=True):
        runs = 1 / run_length(plan, operand, tile) / itemsize
        amounts["store"] += runs
        amounts["shift"] += runs * bool(store.granule)
        amounts["split_sector"] += runs * bool(store.granule and not store.halo)
        amounts["cut"] += (store.shift_step < store.vector) / prod(problem.sizes[a] for a in store.order) / itemsize
    return amounts


def _instructions(kernel: RunKernel, arithmetic: float) -> float:
    """Of one block, for each lane."""
    loaded = 0 if kernel.bulk else sum(load.runs * load.vectors for load in kernel.loads if not load.is_filled)
    count: float = START * kernel.threads + LOAD * loaded
    for store, read in zip(kernel.stores, kernel.program.loads_of_results, strict=True):
        elementwise = store.vector * (3 + len(store.order)) / 2
        gathers = sum(6 if store.alignments[place] else elementwise for place in read if kernel.loads[place].order)
        cuts = 2 * store.vector * (store.shift_step < store.vector and not store.halo)
        run = store.slots * (STORE + gathers + store.vector * arithmetic) + cuts * (CUT + arithmetic)
        count += kernel.runs_of(store) * run
    return count

"""Prices a run kernel's tile: the share by which it is expected to be slower than a copy."""

from math import prod
from operator import add

from tma_transpose.heuristics.costs import FITTED
from tma_transpose.heuristics.memory import is_small
from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.planning.gpu import LINE_BYTES, Gpu
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.run_plan import run_rank, starts_aligned
from tma_transpose.validators.bank_conflicts import access_costs

CYCLES_PER_SECOND = 1.75e9  # an SM's clock under load
FREE_GATHER_SHARE = 0.7  # of shared memory's time; the loads need the rest


def copy_itemsize(problem: Problem) -> float:
    """Of the copy that would move as many bytes for each element."""
    return problem.moved_bytes / 2 / prod(problem.sizes)


def amounts_of(problem: Problem, gpu: Gpu, kernel: RunKernel, *, with_conflicts: bool = True) -> dict[str, float]:
    """How much of each cost it has. Counting conflicts is slow."""
    tile, itemsize, small = kernel.tile, copy_itemsize(problem), is_small(problem, gpu)
    amounts = dict.fromkeys(FITTED, 0.0)
    for operand in (operand for operand in problem.inputs if any(operand.strides)):
        starts_on_lines = starts_aligned(problem, operand, tile, run_rank(problem, operand, tile), LINE_BYTES)
        share = prod(tile[axis] for axis in operand.axes_inside_out) / prod(tile)
        runs = share / _run_length(problem, operand, tile) / itemsize
        amounts["load" if starts_on_lines and not small else "split_load"] += runs
    for operand, store in zip(problem.outputs, kernel.stores, strict=True):
        runs = 1 / _run_length(problem, operand, tile) / itemsize
        amounts["store"] += runs
        amounts["shift"] += runs * bool(store.granule)
        amounts["split_sector"] += runs * bool(store.granule and not store.halo)
        amounts["cut"] += (store.shift_step < store.vector) / prod(problem.sizes[a] for a in store.order) / itemsize
    tile_bytes, tiles = prod(tile) * itemsize, problem.count_tiles(tile)
    used_bytes, halo = problem.moved_bytes / 2 / tiles, (prod(map(add, tile, kernel.halo)) / prod(tile) - 1) / itemsize
    return amounts | {
        "block": 1 / used_bytes,
        "tile_byte": tile_bytes,
        "small_tile_element": small * prod(tile),
        "idle_thread": (tile_bytes / used_bytes - 1) / itemsize,
        "halo": halo / itemsize,
        "small_halo": small * halo,
        "last_wave": gpu.multiprocessors / tiles,
        "conflict": _gather_beyond_its_share(gpu, kernel, tile_bytes) if with_conflicts else 0,
    }


def _gather_beyond_its_share(gpu: Gpu, kernel: RunKernel, tile_bytes: float) -> float:
    """Shared memory makes one pass a cycle. Past a share of that, the gather sets the pace and DRAM waits."""
    cycles = 2 * tile_bytes / gpu.bytes_per_sm_second * CYCLES_PER_SECOND
    return max(sum(cost.wavefronts for cost in access_costs(kernel)) / cycles - FREE_GATHER_SHARE, 0)


def _run_length(problem: Problem, operand: Operand, tile: tuple[int, ...]) -> float:
    """Elements on average, partial tiles included."""
    axes = operand.axes_inside_out[: run_rank(problem, operand, tile)]
    return prod(problem.sizes[axis] / ceil_div(problem.sizes[axis], tile[axis]) for axis in axes)

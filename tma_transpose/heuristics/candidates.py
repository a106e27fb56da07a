"""Lists the legal plans for a problem, and ranks them by price."""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import chain
from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.heuristics.costs import costs_of, price_of
from tma_transpose.heuristics.run_amounts import run_amounts
from tma_transpose.heuristics.runs import has_a_fitting_tile, run_candidates
from tma_transpose.heuristics.sides import choose_sides, workable_modes
from tma_transpose.heuristics.tile_amounts import tile_amounts
from tma_transpose.heuristics.tiles import stays_in_registers, tile_candidates
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.division import needs_fill
from tma_transpose.planning.gpu import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Gpu
from tma_transpose.planning.layout import laid_out
from tma_transpose.planning.params import Method, TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.sides import along_output, arranged, is_transpose, matrices_of, tma_obstacle
from tma_transpose.planning.tile_kernel import TileKernel
from tma_transpose.validators.plans import check_limits

# A run kernel is compiled for a narrow range of shapes. Below this it could save under a microsecond.
RUNS_MIN_BYTES = 1_000_000
WAVE_OF_BLOCKS = 4  # on each SM
MIN_MATRIX_BYTES = 1024  # read and written. A tile kernel's block takes one matrix, and at half of this reaches 40%.


def methods_for(problem: Problem, gpu: Gpu) -> list[Method]:
    """Where TMA can address every matrix, it is the tile kernel's way. With long rows it has no rival."""
    tiled = along_output(problem)
    has_tma = is_transpose(problem) and bool(workable_modes(problem, gpu))
    is_all_tma = has_tma and not any(tma_obstacle(tiled, matrix, gpu) for matrix in matrices_of(tiled))
    is_worth_runs = problem.moved_bytes >= RUNS_MIN_BYTES or _has_tiny_matrices(problem, gpu)
    has_no_rival = (is_all_tma and _has_long_rows(problem)) or (stays_in_registers(problem) and not needs_fill(problem))
    applies: dict[Method, bool] = {
        "tma": has_tma,
        "registers": not is_all_tma,
        "runs": is_worth_runs and not has_no_rival and has_a_fitting_tile(problem),
    }
    return [method for method in applies if applies[method]]


def _has_tiny_matrices(problem: Problem, gpu: Gpu) -> bool:
    """And more of them than one wave of blocks takes."""
    matrices = prod(along_output(problem).sizes[:-2])
    return problem.moved_bytes // matrices < MIN_MATRIX_BYTES and matrices > WAVE_OF_BLOCKS * gpu.multiprocessors


def _has_long_rows(problem: Problem) -> bool:
    """Of two cache lines or more, in whole sectors."""
    return all(
        problem.sizes[operand.axes_inside_out[0]] * operand.itemsize >= 2 * LINE_BYTES
        and all(stride == 1 or stride * operand.itemsize % SECTOR_BYTES == 0 for stride in operand.strides)
        for operand in problem.operands
        if operand.is_tiled
    )


def refuse_tiny_matrices(problem: Problem, gpu: Gpu) -> None:
    """Where there is no run kernel, and the fallback is faster. Eager is not, on the several passes of a pad or a join.

    Stock nvFuser asserts on an offset pointer, so those stay with us, however slow.
    """
    rows, columns = along_output(problem).sizes[-2:]
    is_plain = all(operand.alignment == VECTOR_BYTES and not operand.is_bounded for operand in problem.inputs)
    if _has_tiny_matrices(problem, gpu) and is_plain and problem.moved_bytes >= RUNS_MIN_BYTES:
        raise Unsupported(
            f"it is a batch of {rows} x {columns} matrices, too small to fill a block each. "
            "method='registers' runs it all the same."
        )


def completions(problem: Problem, gpu: Gpu, params: TransposeParams) -> list[TransposeParams]:
    """`params` has a method. Each has another tile, and the fields that follow from it."""
    params = params.filled(store_cache_policy="normal")
    if params.method == "runs":
        return run_candidates(problem, gpu, params)
    params = choose_sides(problem, gpu, params)
    return tile_candidates(arranged(problem, params), gpu, params)


def legal_plans(problem: Problem, gpu: Gpu, candidates: Iterable[TransposeParams]) -> list[Plan]:
    plans = []
    for params in candidates:
        try:
            check_limits(plan := laid_out(problem, params, gpu))
        except Unsupported:
            continue
        plans.append(plan)
    return plans


def plans_of(problem: Problem, gpu: Gpu, methods: list[Method] | None = None) -> list[Plan]:
    """By default of every method that applies."""
    methods = methods or methods_for(problem, gpu)
    listed = (completions(problem, gpu, TransposeParams(method=method)) for method in methods)
    return legal_plans(problem, gpu, chain.from_iterable(listed))


def price(plan: Plan, *, with_conflicts: bool = True) -> float:
    return price_of(amounts_of(plan, with_conflicts=with_conflicts), costs_of(plan.gpu))


def amounts_of(plan: Plan, *, with_conflicts: bool = True) -> dict[str, float]:
    """How much of each cost it has. Counting bank conflicts is slow."""
    if isinstance(plan.kernel, RunKernel):
        return run_amounts(plan, plan.kernel, with_conflicts=with_conflicts)
    assert isinstance(plan.kernel, TileKernel)
    return tile_amounts(plan, plan.kernel, with_conflicts=with_conflicts)


def by_price(plans: list[Plan]) -> Iterator[tuple[float, Plan]]:
    """The cheapest first. Bank conflicts only add to a price, so they are counted only for the one in front."""

    def entry(place: int, is_whole: bool) -> tuple[float, int, bool]:
        return price(plans[place], with_conflicts=is_whole), place, is_whole

    heapify(queue := [entry(place, False) for place in range(len(plans))])
    while queue:
        least, place, is_whole = heappop(queue)
        if is_whole:
            yield least, plans[place]
        else:
            heappush(queue, entry(place, True))


def cheapest(plans: list[Plan]) -> Plan:
    return next(by_price(plans))[1]

"""The time of a copy as large as a problem, in which every amount is measured."""

from math import prod

from tma_transpose.heuristics.memory import is_small
from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.problem import Operand, Program
from tma_transpose.planning.gpu import WARP, Gpu
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_plan import run_rank
from tma_transpose.validators.bank_conflicts import access_costs

CYCLES_PER_SECOND = 1.75e9  # an SM's clock under load
LAUNCH_SECONDS = 1.6e-6  # what a copy takes beyond its bytes
SHARE_OF_PEAK = 0.89  # of the memory's rate, which a copy reaches
LANES_PER_CYCLE = 4 * WARP  # that an SM issues
FREE_SHARE = 0.7  # of an SM's issue slots or of its shared memory. Beyond it, the SM sets the pace and DRAM waits.


def streaming_seconds(moved_bytes: int, gpu: Gpu) -> float:
    return moved_bytes / (SHARE_OF_PEAK * gpu.bytes_per_sm_second * gpu.multiprocessors)


class Pace:
    def __init__(self, plan: Plan) -> None:
        problem, gpu = plan.problem, plan.gpu
        streaming = streaming_seconds(problem.moved_bytes, gpu)
        self.seconds = streaming + LAUNCH_SECONDS
        self.cycles = self.seconds * CYCLES_PER_SECOND
        self.microsecond = 1e-6 / self.seconds
        # The share that goes to the bytes, and the same for one kind of tensor only.
        self.streaming = streaming / self.seconds
        self.in_l2 = self.streaming * is_small(problem, gpu)
        self.in_dram = self.streaming - self.in_l2
        self.blocks_per_sm = prod(plan.grid) / gpu.multiprocessors
        self.arithmetic = instructions_of(problem.program)

    def busy(self, cycles_per_block: float) -> float:
        """The share of the time for which that occupies each SM."""
        return cycles_per_block * self.blocks_per_sm / self.cycles


def conflicts_beyond_share(plan: Plan, block_bytes: float, other_passes: float = 0) -> float:
    """Of the time in which the memory moves one block's bytes. Shared memory makes one pass a cycle."""
    cycles = block_bytes / plan.gpu.bytes_per_sm_second * CYCLES_PER_SECOND
    return max((other_passes + sum(cost.wavefronts for cost in access_costs(plan.kernel))) / cycles - FREE_SHARE, 0)


def instructions_of(program: Program) -> float:
    """For each element. Casts go in pairs, and that of a number is made once."""
    width = 2 if any(step.dtype == "float64" for step in program.steps) else 1
    casts = sum(step.op == "cast" and program.steps[step.sources[0]].op != "scalar" for step in program.steps)
    return sum(program.costs) * width + casts / 2


def run_length(plan: Plan, operand: Operand, tile: tuple[int, ...]) -> float:
    """The elements that lie side by side in a tile, on average, partial tiles included."""
    sizes, axes = plan.problem.sizes, operand.axes_inside_out[: run_rank(plan.problem, operand, tile)]
    return prod(sizes[axis] / ceil_div(sizes[axis], tile[axis]) for axis in axes)

"""What the memory system wants of any kernel: how much in flight, and which L2 policy.

The figures are shares of copy speed on an H100.
"""

from math import prod

from tma_transpose.ir.problem import Problem
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.params import CachePolicy, TransposeParams

# Resident blocks should hold this long a stretch of the memory's traffic: 80 KB on each SM of an H100. With 48 KB the
# memory idles (91%), and each further 16 KB costs a third of a point, as more DRAM pages are open at once.
SECONDS_IN_FLIGHT = 3.2e-6
# With a dearer operation a block computes for so long that a cap on blocks would leave the memory idle.
MAX_CHEAP_COST = 2


def resident_blocks(problem: Problem, gpu: Gpu, tiles: int) -> int:
    """Too few blocks cost far more than too many, so the count is rounded up a little early."""
    bytes_per_sm = gpu.bytes_per_sm_second * SECONDS_IN_FLIGHT
    return max(int(bytes_per_sm * tiles / problem.moved_bytes + 0.7), 2)


def copy_itemsize(problem: Problem) -> float:
    """Of the copy that would move as many bytes for each element."""
    return problem.moved_bytes / 2 / prod(problem.sizes)


def is_small(problem: Problem, gpu: Gpu) -> bool:
    """Whether it fits in L2. It then ends within microseconds, and latency counts for more than DRAM's pages."""
    return problem.moved_bytes <= gpu.l2_bytes


def size_class(problem: Problem, gpu: Gpu) -> tuple[int, bool]:
    """Within one, the same parameters serve about equally well."""
    return (problem.moved_bytes // 2**20).bit_length(), is_small(problem, gpu)


def load_policy(params: TransposeParams, *, all_at_once: bool) -> CachePolicy:
    """An input that is loaded all at once makes way for the output, which the next kernel finds in L2: up to 13 points.

    On a larger one evict_first slows the consumer. evict_last gains 1 to 3 points, but its lines stay in L2 afterwards,
    and slow later kernels that need most of it. Only TMA takes a policy.
    """
    return "evict_first" if params.use_tma_load and all_at_once else "normal"

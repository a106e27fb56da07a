"""What the memory system wants of any kernel: how much in flight, and which L2 policy.

The figures are shares of copy speed on an H100, from the sweeps that docs/performance.md describes.
"""

from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.params import CachePolicy
from tma_transpose.planning.problem import Problem

# Resident blocks should hold this long a stretch of the memory's traffic: 80 KB on each SM of an H100. With 48 KB the
# memory idles (91%), and each further 16 KB costs a third of a point, as more DRAM pages are open at once.
SECONDS_IN_FLIGHT = 3.2e-6


def bytes_in_flight_per_sm(gpu: Gpu) -> float:
    """Loads and stores together."""
    return gpu.bytes_per_second * SECONDS_IN_FLIGHT / gpu.multiprocessors


def is_small(problem: Problem, gpu: Gpu) -> bool:
    """Whether it fits in L2. It then ends within microseconds, and latency counts for more than DRAM's pages."""
    return problem.moved_bytes <= gpu.l2_bytes


def load_policy(problem: Problem, gpu: Gpu) -> CachePolicy:
    """A small input makes way for the output, which the next kernel then finds in L2: up to 12 points.

    A large one is kept, so that a line which two tiles share is read once: 1 to 3 points.
    """
    return "evict_first" if is_small(problem, gpu) else "evict_last"

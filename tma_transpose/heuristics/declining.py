"""Problems that one kernel of ours can take, and that another way does faster."""

from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.heuristics.candidates import MIN_MATRIX_BYTES, methods_for
from tma_transpose.heuristics.memory import is_small
from tma_transpose.heuristics.pace import CYCLES_PER_SECOND, LAUNCH_SECONDS, streaming_seconds
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.planning.gpu import SECTOR_BYTES, Gpu
from tma_transpose.planning.sides import along_output


def refuse_if_two_kernels_are_cheaper(problem: Problem, gpu: Gpu) -> None:
    """An SM takes in one sector a cycle. A second kernel would store the scattered operands, and load them in order."""
    scattered = _scattered(problem)
    sectors = sum(problem.bytes_of(operand) // operand.itemsize for operand in scattered)
    one = sectors / (gpu.multiprocessors * CYCLES_PER_SECOND)
    if not is_small(problem, gpu):  # then each sector comes from DRAM again
        one = max(one, streaming_seconds(sectors * SECTOR_BYTES, gpu))
    two = LAUNCH_SECONDS + streaming_seconds(problem.moved_bytes + 2 * sum(map(problem.bytes_of, scattered)), gpu)
    if scattered and one > two:
        raise Unsupported("a reshape across a transpose scatters its loads, so two kernels are faster than one")


def refuse_if_stock_is_faster(problem: Problem, gpu: Gpu) -> None:
    """Stock nvFuser's pointwise kernel takes elements in any order, and fills its blocks whatever the shape."""
    if 4 * sum(map(problem.bytes_of, _scattered(problem))) > problem.moved_bytes:
        raise Unsupported("a reshape across a transpose scatters its loads, so nvFuser's own kernel is faster")
    *batch, rows, columns = along_output(problem).sizes
    is_tiny = prod(batch) > 1 and problem.moved_bytes < MIN_MATRIX_BYTES * prod(batch)
    if is_tiny and any(o.is_bounded for o in problem.inputs) and "runs" not in methods_for(problem, gpu):
        raise Unsupported(f"it pads or concatenates a few {rows} x {columns} matrices, too small to fill a block")


def _scattered(problem: Problem) -> list[Operand]:
    """Those that are read whole, though no axis has neighbours in one sector."""

    def is_scattered(operand: Operand) -> bool:
        if not (window := operand.window) or not window.derived or operand.role != "values":
            return False
        steps = [step for step, size in zip(window.usual_steps(), problem.sizes, strict=True) if step and size > 1]
        return min(steps, default=0) * operand.itemsize >= SECTOR_BYTES and 2 * window.elements > window.span

    return list(filter(is_scattered, problem.inputs))

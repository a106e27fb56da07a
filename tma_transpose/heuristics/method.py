"""Chooses among the three kernels, and which side of a TMA kernel transposes."""

from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.heuristics.memory import is_small
from tma_transpose.heuristics.runs import has_a_fitting_tile
from tma_transpose.ir.problem import Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.gpu import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Gpu
from tma_transpose.planning.params import Method, TransposeParams
from tma_transpose.planning.sides import (
    along_output,
    arranged,
    is_crossing,
    is_transpose,
    layout_groups,
    moves_by_tma,
    tma_obstacle,
    transposing_operands,
)

# A run kernel is compiled for a narrow range of shapes. Below this it could save under a microsecond.
RUNS_MIN_BYTES = 1_000_000
# With less for each SM, shifting an odd output's rows costs more than it saves, and registers are up to 20 points
# faster. That is at one byte an element; a shift of wider ones is cheaper in proportion.
SHIFT_MIN_BYTES_PER_SM = 64 * 1024
MIN_ROW_BYTES = 64  # with shorter ones a box is mostly empty, while a run kernel's tile joins them over more axes
MIN_MATRIX_BYTES = 2048  # a tile kernel's block takes at most one matrix of a batch, and less leaves its threads idle
MIN_ACCESS_BYTES = 8  # a tile kernel with narrower ones reaches 20 to 75% of copy speed
MAX_COST_BESIDE_A_GATHER = 25  # instructions. With a GELU the SMs set the pace, and gathers cost 7 to 10 points.
WAVE_OF_BLOCKS = 4  # on each SM
MIN_FUSED_MATRIX_BYTES = 1024  # read and written. At half of this, tiles reach 40% of copy speed.


def is_output_smem_transpose(problem: Problem) -> bool:
    """The count rule: the smaller group of operands crosses swizzled shared memory.

    Where all inputs have one layout and all outputs the other, that is `n_inputs > n_outputs`.
    """
    return layout_groups(problem)[0].outputs > 0


def workable_modes(problem: Problem, gpu: Gpu) -> list[bool]:
    """The values of is_output_smem_transpose whose side TMA can address, the count rule's first."""
    modes = []
    for mode in (rule := is_output_smem_transpose(problem), not rule):
        if mode or any(group.inputs for group in layout_groups(problem)):
            params = TransposeParams(is_output_smem_transpose=mode)
            tiled = arranged(problem, params)
            if any(tma_obstacle(tiled, operand, gpu) is None for operand in transposing_operands(tiled, params)):
                modes.append(mode)
    return modes


def fastest_method(problem: Problem, gpu: Gpu, may_use_runs: bool) -> Method:
    is_tiny = _has_tiny_matrices(problem, gpu)
    if may_use_runs and (is_tiny or problem.moved_bytes >= RUNS_MIN_BYTES) and has_a_fitting_tile(problem):
        if problem.program.is_copy and problem.inputs[0].is_tiled and not is_tiny:
            return _method_for_copy(problem, gpu)
        if is_tiny or _starves_a_tile_kernel(problem):
            return "runs"
    if is_tiny:
        _refuse_tiny_matrices(problem)
    return "tma" if is_transpose(problem) and _tma_beats_registers(problem, gpu) else "registers"


def _has_tiny_matrices(problem: Problem, gpu: Gpu) -> bool:
    """And more of them than one wave of blocks takes."""
    matrices = prod(along_output(problem).sizes[:-2])
    return problem.moved_bytes // matrices < MIN_FUSED_MATRIX_BYTES and matrices > WAVE_OF_BLOCKS * gpu.multiprocessors


def _refuse_tiny_matrices(problem: Problem) -> None:
    """Stock nvFuser asserts on an offset pointer, so those stay with us, however slow."""
    rows, columns = along_output(problem).sizes[-2:]
    if problem.moved_bytes >= RUNS_MIN_BYTES and all(operand.alignment == VECTOR_BYTES for operand in problem.inputs):
        raise Unsupported(
            f"it is a batch of {rows} x {columns} matrices, too small to fill a block each. "
            "method='registers' runs it all the same."
        )


def _starves_a_tile_kernel(problem: Problem) -> bool:
    """Whether its matrices are small or lie apart, or some tensor's rows are short or allow only narrow accesses."""
    tiled = along_output(problem)
    if not is_transpose(problem) and len({tuple(o.axes_inside_out) for o in problem.operands if o.is_tiled}) > 1:
        return True
    if tiled.moved_bytes // prod(tiled.sizes[:-2]) < 2 * MIN_MATRIX_BYTES:
        return True
    has_time = sum(problem.program.costs) <= MAX_COST_BESIDE_A_GATHER
    for operand in (operand for operand in problem.operands if operand.is_tiled):
        row = problem.sizes[axis := operand.axes_inside_out[0]]
        access = gcd(row, operand.widest_vector(axis))
        if row * operand.itemsize < MIN_ROW_BYTES or (access * operand.itemsize < MIN_ACCESS_BYTES and has_time):
            return True
    return False


def _tma_beats_registers(problem: Problem, gpu: Gpu) -> bool:
    if not (modes := workable_modes(problem, gpu)):
        return False
    params = TransposeParams(is_output_smem_transpose=modes[0], use_tma_load=True, use_tma_store=modes[0])
    tiled = arranged(problem, params)
    whole = [operand for operand in tiled.operands if all(operand.strides[-2:]) and operand.role != "mask"]
    plain = [operand for operand in whole if not moves_by_tma(tiled, operand, params, gpu)]
    has_tma_loads = any(moves_by_tma(tiled, operand, params, gpu) for operand in tiled.inputs)
    if has_tma_loads and modes[0] == is_output_smem_transpose(problem):
        return True
    # Threads lie along the free side, so plain accesses across it are short: 5 to 30 points under registers.
    # A TMA store alone adds latency, which costs a small tensor 10 points.
    return not any(map(is_crossing, plain)) and (has_tma_loads or not is_small(problem, gpu))


def _method_for_copy(problem: Problem, gpu: Gpu) -> Method:
    tiled = along_output(problem)
    source, target = tiled.operands
    if prod(tiled.sizes[-2:]) * source.itemsize < MIN_MATRIX_BYTES:
        return "runs"
    if not is_transpose(problem) or tma_obstacle(tiled, source, gpu):
        return "runs"
    rows = [size * source.itemsize for size in tiled.sizes[-2:]]
    if tma_obstacle(tiled, target, gpu):
        repays_a_shift = problem.moved_bytes * source.itemsize >= SHIFT_MIN_BYTES_PER_SM * gpu.multiprocessors
        return "runs" if repays_a_shift or rows[1] < SECTOR_BYTES else "registers"
    if is_small(problem, gpu):
        return "tma" if min(rows) >= MIN_ROW_BYTES else "runs"
    pitches = source.strides[-1] * source.itemsize, target.strides[-2] * source.itemsize
    return "tma" if all(map(_suits_a_box, rows, pitches)) else "runs"


def _suits_a_box(row: int, pitch: int) -> bool:
    """A box that cuts sectors is up to 9 points slower than runs. Short rows must also be neighbours in memory."""
    return gcd(row, pitch) % SECTOR_BYTES == 0 and (row >= 2 * LINE_BYTES or MIN_ROW_BYTES <= row == pitch)

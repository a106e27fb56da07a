"""The choices of the kernel that quantizes. Its recipes fix its tile.

The figures are shares of copy speed on an H100.
"""

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.ir.integers import ceil_div, ceil_power_of_two
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.block_kernel import SIDE, SUB, loads_by_rows, registers_of
from tma_transpose.planning.block_plan import arranged_blocks, block_parts
from tma_transpose.planning.gpu import SECTOR_BYTES, Gpu
from tma_transpose.planning.line_kernel import MAX_LANES
from tma_transpose.planning.line_plan import line_length
from tma_transpose.planning.params import TransposeParams

FIELDS, LINE_FIELDS = ("tile_order", "resident_blocks"), ("lanes_along_free_side", "chunks_per_thread")
ROW_CHUNKS = 4  # for each thread, whose loads are all in flight at once
FEW_TILES = 2  # on each SM. A tile's 64 elements for each thread then take longer than the memory does.
# Three blocks leave a thread 80 registers, and one loads while the others compute: 7 points over two on SwiGLU.
# Four gain nothing, and lose 3 points on a small tensor.
RESIDENT_BLOCKS = 3
MAX_LOADED_REGISTERS = 64  # of those 80
SPILLING_REGISTERS = 128  # all that two blocks leave a thread. Two kernels are then faster.


def choose_blocks(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    given = {name: value for name, value in params.given().items() if value != "blocks"}
    if given and given.keys() <= set(LINE_FIELDS) and line_length(problem):
        return params.filled(method="blocks")
    if idle := [f"{name}={value!r}" for name, value in given.items() if name not in FIELDS]:
        raise InvalidParams(
            f"`quantize` has one method, 'blocks', with no use for {', '.join(idle)}. It takes {' and '.join(FIELDS)}."
        )
    if not given and (in_lines := _in_lines(problem, gpu)):
        return in_lines
    problem, moves, sides = arranged_blocks(problem)
    parts, stored = block_parts(problem, moves), sum(registers_of(move) for move in moves if move and move.is_output)
    batches = SUB if loads_by_rows(parts, moves) else 1
    loaded = stored + max(sum(registers_of(moves[n]) for n in part.program.loads) for part in parts) // batches
    if loaded > SPILLING_REGISTERS and any(operand.window for operand in problem.inputs):
        raise Unsupported("the pads or concatenations before `quantize` need more registers than a thread has")
    holds_floats = problem.program.steps[problem.program.results[-1]].dtype == "float32"
    # Blocks that follow the input are 2 points faster. But where lines cut sectors, neighbours have to complete them
    # while they are in L2: 16 points.
    pitches = {s.is_crossing: problem.sizes_of(problem.operands[s.data])[-1] for s in sides if s.data is not None}
    is_cut = [is_crossing for is_crossing, pitch in pitches.items() if pitch % SECTOR_BYTES] == [True]
    return params.filled(
        method="blocks",
        tile_order="output" if is_cut else "input",
        resident_blocks=RESIDENT_BLOCKS - (loaded > MAX_LOADED_REGISTERS or holds_floats),
    )


def _in_lines(problem: Problem, gpu: Gpu) -> TransposeParams | None:
    """A line kernel reads x once for "row", and spreads a few rows over all SMs. It computes every part of a join."""
    if (length := line_length(problem)) is None or len(block_parts(*arranged_blocks(problem)[:2])) > 1:
        return None
    if problem.recipe and problem.recipe.measures_first:
        lanes = min(ceil_power_of_two(ceil_div(length, SUB * ROW_CHUNKS)), MAX_LANES)
    elif problem.count_tiles((SIDE, SIDE)) <= FEW_TILES * gpu.multiprocessors:
        lanes = length // SUB
    else:
        return None
    return TransposeParams(
        method="blocks", lanes_along_free_side=lanes, chunks_per_thread=ceil_div(length, lanes * SUB)
    )

"""The choices of the kernel that quantizes. Its recipes fix its tile.

The figures are shares of copy speed on an H100.
"""

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.block_kernel import SUB, loads_by_rows, registers_of
from tma_transpose.planning.block_plan import arranged_blocks, block_parts
from tma_transpose.planning.gpu import SECTOR_BYTES
from tma_transpose.planning.params import TransposeParams

FIELDS = ("tile_order", "resident_blocks")
# Three blocks leave a thread 80 registers, and one loads while the others compute: 7 points over two on SwiGLU.
# Four gain nothing, and lose 3 points on a small tensor.
RESIDENT_BLOCKS = 3
MAX_LOADED_REGISTERS = 64  # of those 80
SPILLING_REGISTERS = 128  # all that two blocks leave a thread. Two kernels are then faster.


def choose_blocks(problem: Problem, params: TransposeParams) -> TransposeParams:
    given = params.given().items()
    if idle := [f"{name}={value!r}" for name, value in given if name not in FIELDS and value != "blocks"]:
        raise InvalidParams(
            f"`quantize` has one kernel, method='blocks', with no use for {', '.join(idle)}. "
            f"It takes {' and '.join(FIELDS)}."
        )
    problem, moves, sides = arranged_blocks(problem)
    parts, stored = block_parts(problem, moves), sum(registers_of(move) for move in moves if move and move.is_output)
    batches = SUB if loads_by_rows(parts, moves) else 1
    loaded = stored + max(sum(registers_of(moves[n]) for n in part.program.loads) for part in parts) // batches
    if loaded > SPILLING_REGISTERS and any(operand.window for operand in problem.inputs):
        raise Unsupported("its pads or joins would load more before `quantize` than a thread's registers hold")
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

"""The renderer of the flag and `schedule`: nvFuser's generator, and ours for what it lacks or gets wrong."""

import logging
from pathlib import Path

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.problem import Step
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer, Source
from tma_transpose.nvfuser.build import SOURCES
from tma_transpose.nvfuser.lower import NotLowered, tile_source
from tma_transpose.nvfuser.native import NVFUSER_DTYPES
from tma_transpose.nvfuser.opcodes import CODES
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.plan import Kernel
from tma_transpose.planning.tile_kernel import TileKernel

logger = logging.getLogger("tma_transpose")
MAX_STEPS = 256  # its kernels unroll the whole program, and take the square of its length to compile
LEAVES = ("load", "scalar", "cpu_scalar", "constant")
# Its integers overflow as C++'s do, with no defined result, and its relu of one goes through a float.
WRONG_ON_INTEGERS = ("add", "sub", "mul", "neg", "abs", "pow", "lshift", "rshift", "relu")


def render(kernel: Kernel, gpu: Gpu) -> Source:
    # On sm_120 and later, its TMA loads each become a system call.
    if isinstance(kernel, TileKernel) and gpu.capability < (12, 0) and is_expressible(kernel):
        try:
            return tile_source(kernel)
        except NotLowered as refusal:
            logger.info("our own renderer writes this kernel: %s", refusal)
    return OWN_RENDERER.render(kernel, gpu)


def is_expressible(kernel: TileKernel) -> bool:
    program = kernel.program

    def is_right(step: Step) -> bool:
        dtypes = {step.dtype, *(program.steps[source].dtype for source in step.sources)}
        kinds = {DTYPES[dtype].kind for dtype in dtypes}
        if step.op == "cast":  # it rounds to e8m0 upwards, and asks only a real part whether it is zero
            return "float8_e8m0fnu" not in dtypes and kinds != {"complex", "bool"}
        return step.op in LEAVES or (step.op in CODES and not (step.op in WRONG_ON_INTEGERS and kinds == {"int"}))

    # Its `full` cannot be lowered before the sizes are known, so a result has to take its axes from a load.
    if any(move.is_amax or move.window for move in kernel.moves) or not all(program.loads_of_results):
        return False
    steps = program.steps
    return len(steps) <= MAX_STEPS and all(step.dtype in NVFUSER_DTYPES and is_right(step) for step in steps)


FLAG_RENDERER = Renderer(render, (*OWN_RENDERER.folders, Path(__file__).parent, SOURCES))

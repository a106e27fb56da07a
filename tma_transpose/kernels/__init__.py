"""Our renderers: a function for each kernel family, from a frozen kernel to CUDA source. They decide nothing."""

from tma_transpose.kernels.block_source import block_source, line_source
from tma_transpose.kernels.run_source import run_source
from tma_transpose.kernels.source import HEADERS, Renderer, Source
from tma_transpose.kernels.tile_source import tile_source
from tma_transpose.planning.block_kernel import BlockKernel
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.line_kernel import LineKernel
from tma_transpose.planning.plan import Kernel
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.tile_kernel import TileKernel


def render(kernel: Kernel, gpu: Gpu) -> Source:
    """One source serves every card."""
    if isinstance(kernel, RunKernel):
        return run_source(kernel)
    if isinstance(kernel, BlockKernel):
        return block_source(kernel)
    if isinstance(kernel, LineKernel):
        return line_source(kernel)
    assert isinstance(kernel, TileKernel)
    return tile_source(kernel)


OWN_RENDERER = Renderer(render, tuple(HEADERS.with_name(name) for name in ("ir", "planning", "kernels", "runtime")))

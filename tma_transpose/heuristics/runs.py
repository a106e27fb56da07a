"""Sizes the run kernel's tile."""

from math import prod

from tma_transpose.planning.gpu import VECTOR_BYTES, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.problem import Problem
from tma_transpose.planning.run_plan import runs_obstacle, tile_extents

RUN_TILE_BYTES = 8 * 1024
THREADS = 128


def choose_runs(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    if runs_obstacle(problem):
        return params  # the plan says why
    params = params.filled(cache_policy="normal")
    itemsize = problem.operands[0].itemsize
    runs = [params.tile_size1 or 32 // itemsize, params.tile_size2 or 32 // itemsize]
    # Double each side in turn, the output's first, while the tile stays within its budget.
    for side in [side for side, fixed in enumerate((params.tile_size1, params.tile_size2)) if not fixed] * 10:
        longer = [run * 2 if place == side else run for place, run in enumerate(runs)]
        if prod(tile_extents(problem, *longer)) * itemsize <= RUN_TILE_BYTES:
            runs = longer
    vectors = prod(tile_extents(problem, *runs)) * itemsize // VECTOR_BYTES
    return params.filled(
        is_output_smem_transpose=False,
        use_tma_load=params.cache_policy != "normal",
        use_tma_store=False,
        tile_size1=runs[0],
        tile_size2=runs[1],
        chunks_per_thread=max(vectors // THREADS, 4),
        whole_sectors=True,
    )

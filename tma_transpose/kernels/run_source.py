"""Fills in the constants of runs.cuh."""

from math import prod

from tma_transpose.kernels.source import HEADERS, Parameter, Source, constants, policy_macros
from tma_transpose.planning.run_kernel import RunKernel


def run_source(kernel: RunKernel) -> Source:
    rank, halo = len(kernel.tile), max(kernel.halo)
    numbers = {
        "Rank": rank,
        "Threads": kernel.threads,
        "Vector": kernel.vector,
        "Skew": kernel.skew,
        "Halo": halo,
        "HaloAxis": kernel.halo.index(halo) if halo else -1,
        "Bulk": kernel.bulk,
        "RaggedEnd": kernel.ragged_end,
        "GridRank": len(kernel.grid_order),
        "FlatGrid": kernel.flat_grid,
        "BarrierOffset": kernel.buffers[0].size,
        "LoadRank": kernel.load_rank,
        "LoadRows": kernel.load_rows,
        "LoadRuns": kernel.load_runs,
        "LoadVectors": kernel.load_vectors,
        "StoreRank": kernel.store_rank,
        "StoreRow": prod(kernel.tile[rank - kernel.store_rank + 1 :]),
        "StoreRuns": kernel.store_runs,
        "StoreVectors": kernel.store_vectors,
        "StoreGroup": kernel.store_group,
        "StoreGranule": kernel.store_granule,
        "ShiftStep": kernel.shift_step,
    }
    lists = {
        "TILE": kernel.tile,
        "LOADED": kernel.loaded,
        "SHARED_STRIDES": kernel.shared_strides,
        "JUMP_STEPS": kernel.jump_steps,
        "INPUT_ORDER": kernel.input_order,
        "GRID_ORDER": kernel.grid_order,
    }
    lines = ["#include <vectors.cuh>", *constants(kernel.wide_indices, numbers, lists)]
    # Inputs that leave L2 before the outputs cost speed, so the stores follow.
    prelude = policy_macros(kernel.cache_policy, streams=kernel.cache_policy == "evict_first")
    parameters = tuple(Parameter("tensor", operand, tuple(range(rank))) for operand in (0, 1))
    text = "\n".join([*lines, (HEADERS / "runs.cuh").read_text()])
    return Source("tma_transpose_runs", prelude, text, "", parameters)

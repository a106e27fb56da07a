"""Fills in the constants of copy_runs.cuh."""

from math import prod
from pathlib import Path

from tma_transpose.kernels.source import Parameter, Source, cache_hint
from tma_transpose.planning.run_kernel import RunKernel

FOLDER = Path(__file__).parent
ITEM_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long", 16: "Word16"}


def run_source(kernel: RunKernel) -> Source:
    rank, halo = len(kernel.tile), max(kernel.halo)
    numbers = {
        "Rank": rank,
        "Threads": kernel.threads,
        "Vector": kernel.vector,
        "Skew": kernel.skew,
        "Halo": halo,
        "HaloAxis": kernel.halo.index(halo) if halo else -1,
        "Bulk": int(kernel.bulk),
        "RaggedEnd": int(kernel.ragged_end),
        "GridRank": len(kernel.grid_order),
        "FlatGrid": int(kernel.flat_grid),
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
    lines = [
        "using Word16 = uint4;",
        f"using Item = {ITEM_TYPES[kernel.itemsize]};",
        f"using Index = {'long long' if kernel.wide_indices else 'int'};",
        *(f"constexpr int k{name} = {value};" for name, value in numbers.items()),
        *(f"#define {name} {{{', '.join(map(str, values))}}}" for name, values in lists.items()),
        (FOLDER / "copy_runs.cuh").read_text(),
    ]
    hint = zip(("POLICY", "HINT", "OPERAND"), cache_hint(kernel.cache_policy), strict=True)
    prelude = "".join(f'#define CACHE_{name} "{text}"\n' for name, text in hint)
    # Inputs that leave L2 before the outputs cost speed, so the stores follow. nvFuser's own are always streaming.
    prelude += f'#define STORE_HINT "{".cs" if kernel.cache_policy == "evict_first" else ""}"\n'
    parameters = tuple(Parameter("tensor", operand, tuple(range(rank))) for operand in (0, 1))
    return Source(prelude + (FOLDER / "instructions.cuh").read_text(), "\n".join(lines), "", parameters)

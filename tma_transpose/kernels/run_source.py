"""Fills in the constants, the loads, the stores and the program of runs.cuh, and gives it an entry point."""

from collections.abc import Iterator
from math import prod

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.kernels.move_source import tensor_declaration
from tma_transpose.kernels.program_source import program_argument, program_source, scalar_declarations, unconverted
from tma_transpose.kernels.source import HEADERS, Parameter, Source, constants, policy_macros, struct
from tma_transpose.planning.run_kernel import RunKernel

NAME = "tma_transpose_runs"


def run_source(kernel: RunKernel) -> Source:
    rank, program, inputs = len(kernel.tile), kernel.program, len(kernel.loads)
    offsets = {buffer.operand: buffer.offset for buffer in kernel.buffers}
    numbers = {
        "Rank": rank,
        "Threads": kernel.threads,
        "Bulk": kernel.bulk,
        "MostRuns": max(load.runs for load in kernel.loads),
        "GridRank": len(kernel.grid_order),
        "FlatGrid": kernel.flat_grid,
        "BarrierOffset": offsets.get(None, 0),
    }
    lists = {"TILE": kernel.tile, "HALO": kernel.halo, "GRID_ORDER": kernel.grid_order}
    operands = range(inputs + len(kernel.stores))
    parameters = {
        **{Parameter("tensor", n, tuple(range(rank))): tensor_declaration(n, rank) for n in operands},
        **{Parameter("scalar", n): text for n, text in enumerate(scalar_declarations(program))},
    }
    loaded = ", ".join(f"input{n}" for n in range(inputs))
    lines = [
        "#include <vectors.cuh>",
        *program_source(program),
        *constants(kernel.wide_indices, numbers, lists),
        *_loads(kernel, offsets),
        *_stores(kernel),
        (HEADERS / "runs.cuh").read_text(),
        f'extern "C" __global__ void __launch_bounds__(kThreads) {NAME}(',
        "    " + ",\n    ".join(parameters.values()) + ") {",
        "  const Tile tile = findTile(tensor0.sizes);",
        *(f"  const Input<Load{n}> input{n}(tensor{n}, tile);" for n in range(inputs)),
        f"  loadTile(tile, {loaded});",
        f"  const Program program = {program_argument(program)};",
        *(f"  Output<Store{n - inputs}>(tensor{n}, tile).store(program, {loaded});" for n in operands[inputs:]),
        "}\n",
    ]
    # Inputs that leave L2 before the outputs cost speed, so the stores follow.
    prelude = policy_macros(kernel.cache_policy, streams=kernel.cache_policy == "evict_first")
    return Source(NAME, prelude, "\n".join(lines), "", tuple(parameters))


def _loads(kernel: RunKernel, offsets: dict[int | None, int]) -> Iterator[str]:
    for place, load in enumerate(kernel.loads):
        numbers = {
            "Place": place,
            "Axes": len(load.order),
            "RunRank": load.rank,
            "Rows": load.rows,
            "Runs": load.runs,
            "Vectors": load.vectors,
            "SkewAxis": load.skew_axis,
            "SkewPeriod": load.skew_period,
            "RaggedEnd": load.ragged_end,
            "IsRepeated": load.is_repeated,
            "SharedOffset": offsets.get(place, 0),
        }
        lists = {"axis": load.order or (0,), "extent": load.extents, "stride": load.shared_strides}
        yield from struct(f"Load{place}", load.name, {"Type": DTYPES[load.dtype].cuda}, numbers, lists)


def _stores(kernel: RunKernel) -> Iterator[str]:
    program = kernel.program
    values = [DTYPES[program.steps[unconverted(program, result)].dtype].cuda for result in program.results]
    for place, store in enumerate(kernel.stores):
        numbers = {
            "RunRank": len(store.order),
            "Row": prod(store.extents[:-1]),
            "Runs": kernel.runs_of(store),
            "Vectors": store.vectors,
            "Group": store.group,
            "Granule": store.granule,
            "ShiftStep": store.shift_step,
            "Halo": store.halo,
        }
        lists = {
            "axis": store.order + store.across,
            "jumpStep": kernel.jump_steps(store),
            "alignment": store.alignments,
        }
        *head, end = struct(f"Store{place}", store.name, {"Type": DTYPES[store.dtype].cuda}, numbers, lists)
        yield from head
        yield f"  template <class... In> __device__ static {values[place]} compute(const Program& program, In... in) {{"
        yield from (f"    {value} out{n};" for n, value in enumerate(values))
        yield f"    program.apply(in..., {', '.join(f'out{n}' for n in range(len(values)))});"
        yield from (f"    return out{place};", "  }", end)

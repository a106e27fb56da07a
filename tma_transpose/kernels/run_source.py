"""Fills in the constants, the loads, the stores and the program of runs.cuh, and gives it an entry point."""

from collections.abc import Iterator
from math import prod

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.kernels.move_source import index_checks, move_structs, tensor_declaration
from tma_transpose.kernels.program_source import (
    held_types,
    part_structs,
    parts_lambda,
    program_argument,
    program_source,
    scalar_declarations,
)
from tma_transpose.kernels.source import HEADERS, Parameter, Source, constants, policy_macros, struct
from tma_transpose.planning.fill import Fill
from tma_transpose.planning.run_kernel import RunKernel

NAME = "tma_transpose_runs"
Offsets = dict[int | str | None, int]  # in shared memory, by a load's place or a buffer's name


def run_source(kernel: RunKernel) -> Source:
    rank, program, fill = len(kernel.tile), kernel.program, kernel.fill
    offsets = {buffer.name if buffer.use != "run" else buffer.operand: buffer.offset for buffer in kernel.buffers}
    numbers = {
        "Rank": rank,
        "Threads": kernel.threads,
        "Bulk": kernel.bulk,
        "MostRuns": max((load.runs for load in kernel.loads if not load.is_filled), default=0),
        "GridRank": len(kernel.grid_order),
        "FlatGrid": kernel.flat_grid,
        "BarrierOffset": offsets.get("barrier", 0),
        "Fills": bool(fill),
        **({"Width": fill.rows, "Chunk": fill.chunk} if fill else {}),
    }
    lists = {"TILE": kernel.tile, "HALO": kernel.halo, "GRID_ORDER": kernel.grid_order}
    moves, axes = dict(fill.moves if fill else ()), tuple(range(rank))
    scalars = scalar_declarations(program, *([fill.program] if fill else []))
    parameters = {
        **{Parameter("tensor", n, axes): tensor_declaration(n, rank, moves.get(n)) for n in range(kernel.operands)},
        **{Parameter("scalar", n): text for n, text in scalars.items()},
    }
    copied, targets = kernel.plain_operands
    sources = [*copied, *[0] * (len(kernel.loads) - len(copied))]  # a filled load never touches its tensor
    loaded = ", ".join(f"input{n}" for n in range(len(kernel.loads)))
    lines = [
        "#include <vectors.cuh>",
        *program_source(program),
        *constants(kernel.wide_indices, numbers, lists),
        "#include <tensors.cuh>",
        *_loads(kernel, offsets),
        *_stores(kernel),
        *(_fill_structs(fill, offsets) if fill else ()),
        (HEADERS / "runs.cuh").read_text(),
        f'extern "C" __global__ void __launch_bounds__(kThreads) {NAME}(',
        "    " + ",\n    ".join(parameters.values()) + ") {",
        *index_checks(moves),
        "  const Tile tile = findTile(tensor0.sizes);",
        *(f"  const Input<Load{n}> input{n}(tensor{source}, tile);" for n, source in enumerate(sources)),
        *(parts_lambda(fill.parts, lambda n: f"Loaded<Move{n}>{{tensor{n}}}") if fill else ()),
        f"  loadTile(tile, [&] {{ {_fill_call(fill, len(copied)) if fill else ''} }}, {loaded});",
        f"  const Program program = {program_argument(program)};",
        *(f"  Output<Store{n}>(tensor{target}, tile).store(program, {loaded});" for n, target in enumerate(targets)),
        "}\n",
    ]
    # Inputs that leave L2 before the outputs cost speed, so the stores follow.
    prelude = policy_macros(kernel.cache_policy, streams=kernel.cache_policy == "evict_first")
    return Source(NAME, prelude, "\n".join(lines), "", tuple(parameters))


def _fill_structs(fill: Fill, offsets: Offsets) -> Iterator[str]:
    yield from part_structs(fill.parts, fill.program)
    amaxes = ((operand, move.name) for operand, move in fill.moves if move.is_amax)
    yield from move_structs(fill.program, dict(fill.moves), {n: {"SharedOffset": offsets[name]} for n, name in amaxes})
    numbers = {"Axes": len(fill.order), "Folded": len(fill.folded), "SubTiles": fill.sub_tiles, "Unit": fill.unit}
    numbers |= {"Lead": fill.lead, "RowAxis": fill.row_axis, "RowStep": fill.row_step}
    numbers |= {"LoadsAtOnce": fill.loads_at_once}
    lists = {"axis": fill.order, "count": fill.counts, "extent": fill.extents, "lastFirst": fill.last_firsts}
    yield from struct("Fill", "its sub-tiles", {}, numbers, lists | {"folded": fill.folded})
    yield "#include <run_fill.cuh>"


def _fill_call(fill: Fill, first: int) -> str:
    pairs = enumerate(zip(held_types(fill.program), fill.vectors, strict=False), first)
    results = [f"Filled<Load{n}, {value}, {vector}>{{input{n}}}" for n, (value, vector) in pairs]
    results += (f"Amax<Move{n}>{{tensor{n}}}" for n, move in fill.moves if move.is_amax)
    tests = " & ".join(f"sub.isAlikeUpTo<Move{n}>(row, tensor{n})" for n in fill.steady) or "true"
    return f"fillTile(tile, [&](const SubTile& sub, int row) {{ return {tests}; }}, parts, {', '.join(results)});"


def _loads(kernel: RunKernel, offsets: Offsets) -> Iterator[str]:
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
            "IsFilled": load.is_filled,
            "FirstByte": load.first_byte,
            "ShiftingRank": load.shifting_rank,
            "SharedOffset": offsets.get(place, 0),
        }
        lists = {"axis": load.order or (0,), "extent": load.extents, "stride": load.shared_strides}
        yield from struct(f"Load{place}", load.name, {"Type": DTYPES[load.dtype].cuda}, numbers, lists)


def _stores(kernel: RunKernel) -> Iterator[str]:
    values = held_types(kernel.program)
    for place, store in enumerate(kernel.stores):
        numbers = {
            "RunRank": len(store.order),
            "Row": prod(store.extents[:-1]),
            "Runs": kernel.runs_of(store),
            "Vectors": store.vectors,
            "Slots": store.slots,
            "Group": store.group,
            "Spacing": store.spacing,
            "SkewPlace": store.lane_step[0],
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

"""Fills in the constants, the layouts and the program of blocks.cuh, and gives it an entry point."""

from collections.abc import Iterator

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.recipes import LARGEST
from tma_transpose.kernels.move_source import move_argument, move_structs, tensor_declaration
from tma_transpose.kernels.program_source import (
    part_structs,
    parts_lambda,
    program_argument,
    program_source,
    scalar_declarations,
    unconverted,
)
from tma_transpose.kernels.source import HEADERS, Parameter, Source, constants, policy_macros, struct
from tma_transpose.planning.block_kernel import PLANE_BYTES, SECOND_VECTOR_OFFSET, SIDE, STAGE_PITCH, SUB, BlockKernel

NAMES = {"clear": "tma_transpose_clear", "measure": "tma_transpose_measure", "cast": "tma_transpose_quantize"}


def block_source(kernel: BlockKernel) -> Source:
    recipe, program, rank = kernel.recipe, kernel.program, len(kernel.grid_order)
    numbers = {
        "Rank": rank,
        "Threads": kernel.threads,
        "Width": SUB,
        "Chunk": SUB,
        "FlatGrid": True,
        "BlockLines": recipe.extents[0],
        "BlockLength": recipe.extents[1],
        "Largest": int(LARGEST[recipe.dtype]),
        "PowerOfTwo": recipe.power_of_two,
        "Swizzle": recipe.swizzle,
        "Measures": kernel.job == "measure",
        "RowsAtOnce": kernel.rows_at_once,
        "HasParts": bool(kernel.parts),
        "Grouped": kernel.offsets is not None,
        "HalfPlaneBytes": PLANE_BYTES[2],
        "FloatPlaneBytes": PLANE_BYTES[4],
        "SecondVectorOffset": SECOND_VECTOR_OFFSET,
        "StagePitch": STAGE_PITCH,
    }
    lists = {"TILE": [*[1] * (rank - 2), SIDE, SIDE], "GRID_ORDER": kernel.grid_order}
    computed = program.steps[unconverted(program, program.results[-1])].dtype
    types = {"Computed": computed, "Held": kernel.held_dtype, "Fp8": recipe.dtype, "Stored": recipe.scale_dtype}
    moves = {operand: move for operand, move in enumerate(kernel.moves) if move}
    scalars = [*scalar_declarations(program).values(), "float amaxFloor", "long long rows", "long long columns"]
    parameters = {
        **{
            Parameter("tensor", n, tuple(range(rank))): tensor_declaration(n, rank, m)
            for n, m in enumerate(kernel.moves)
        },
        **{Parameter("scalar", n): text for n, text in enumerate(scalars)},
    }
    arguments = [
        "tensor0.sizes",
        "rows",
        "columns",
        "nullptr" if kernel.offsets is None else f"&tensor{kernel.offsets}",
    ]
    arguments += ["quantizer", "parts" if kernel.parts else program_argument(program)]
    arguments += (move_argument(n, move) for n, move in moves.items() if move.is_output or not kernel.parts)
    lines = [
        "#include <vectors.cuh>",
        *(part_structs(kernel.parts, program) if kernel.parts else program_source(program)),
        *constants(kernel.wide_indices, numbers, lists),
        *(f"using {alias} = {DTYPES[dtype].cuda};" for alias, dtype in types.items()),
        *move_structs(program, moves, {}),
        *_layouts(kernel),
        (HEADERS / "blocks.cuh").read_text(),
        f'extern "C" __global__ void __launch_bounds__(kThreads, {kernel.resident_blocks}) {NAMES[kernel.job]}(',
        "    " + ",\n    ".join(parameters.values()) + ") {",
        f"  {_quantizer(kernel)};",
        *(parts_lambda(kernel.parts, lambda n: move_argument(n, moves[n])) if kernel.parts else ()),
        "  quantizer.clear();" if kernel.job == "clear" else f"  quantizeTile({', '.join(arguments)});",
        "}\n",
    ]
    # Streaming stores would leave L2 before a neighbour has completed their sectors.
    return Source(NAMES[kernel.job], policy_macros("normal", streams=False), "\n".join(lines), "", tuple(parameters))


def _layouts(kernel: BlockKernel) -> Iterator[str]:
    offsets = {buffer.name: buffer.offset for buffer in kernel.buffers}
    for place, side in enumerate(kernel.sides):
        numbers = {
            "IsCrossing": side.is_crossing,
            "IsAligned": side.is_aligned,
            "SpansRows": side.spans_rows,
            "ScaleVector": side.scale_vector,
            **{f"{use.title()}Offset": offsets.get(f"{side.name} {use}", 0) for use in ("maxima", "factors", "stage")},
        }
        yield from struct(f"Layout{place}", side.name, {}, numbers)


def _quantizer(kernel: BlockKernel) -> str:
    """The first tensor stands in for one that a pass does not have, and never touches."""
    layouts = ", ".join(f"Layout{place}" for place in range(len(kernel.sides)))
    sides = (", ".join(f"tensor{n or 0}" for n in (side.data, side.scales, side.maxima)) for side in kernel.sides)
    return f"const Quantizer<{layouts}> quantizer{{{', '.join(f'{{{tensors}}}' for tensors in sides)}, amaxFloor}}"

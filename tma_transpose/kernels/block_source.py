"""Fills in the constants, the layouts and the program of blocks.cuh or lines.cuh, and gives it an entry point."""

from collections.abc import Iterator, Mapping
from itertools import starmap

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.recipes import CUT_BLOCK, LARGEST
from tma_transpose.kernels.move_source import index_checks, move_argument, move_structs, tensor_declaration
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
from tma_transpose.planning.line_kernel import LineKernel
from tma_transpose.planning.moves import Move

NAMES = {"clear": "tma_transpose_clear", "measure": "tma_transpose_measure", "cast": "tma_transpose_quantize"}
LINES_NAME = "tma_transpose_quantize_lines"


def block_source(kernel: BlockKernel) -> Source:
    recipe, program, moves = kernel.recipe, kernel.program, _moves_of(kernel)
    numbers = {
        "Width": SUB,
        "BlockLines": recipe.extents[0],
        "BlockLength": recipe.extents[1],
        "Swizzle": recipe.swizzle,
        "Gap": recipe.gap,
        "Measures": kernel.job == "measure",
        "RowsAtOnce": kernel.rows_at_once,
        "HasParts": bool(kernel.parts),
        "HasNarrowWarps": kernel.has_narrow_warps,
        "Grouped": kernel.offsets is not None and recipe.measures_first,
        "HalfPlaneBytes": PLANE_BYTES[2],
        "FloatPlaneBytes": PLANE_BYTES[4],
        "SecondVectorOffset": SECOND_VECTOR_OFFSET,
        "StagePitch": STAGE_PITCH,
    }
    arguments = ["tensor0.sizes, columns, walksDown, quantizer", "parts" if kernel.parts else program_argument(program)]
    arguments += (move_argument(n, move) for n, move in moves.items() if move.is_output or not kernel.parts)
    definitions = [
        *(part_structs(kernel.parts, program) if kernel.parts else program_source(program)),
        *_definitions(kernel, (SIDE, SIDE), numbers),
        f'#define CUT_BLOCK "{CUT_BLOCK}"',
        *_layouts(kernel),
        (HEADERS / "blocks.cuh").read_text(),
    ]
    body = [
        f"  {_quantizer(kernel)};",
        *(parts_lambda(kernel.parts, lambda n: move_argument(n, moves[n])) if kernel.parts else ()),
        "  quantizer.clear();" if kernel.job == "clear" else f"  quantizeTile({', '.join(arguments)});",
    ]
    return _source(
        kernel, NAMES[kernel.job], f"kThreads, {kernel.resident_blocks}", ["bool walksDown"], definitions, body
    )


def line_source(kernel: LineKernel) -> Source:
    definitions = [
        *program_source(kernel.program),
        *_definitions(kernel, kernel.tile, {"Width": 1, "Lanes": kernel.lanes, "Steps": kernel.chunks}),
        (HEADERS / "lines.cuh").read_text(),
    ]
    used = (
        "rows" if kernel.offsets is None else f"offsetAt(tensor{kernel.offsets}, tensor{kernel.offsets}.sizes[0] - 1)"
    )
    arguments = [f"tensor0.sizes, {used}, rows, tensor{kernel.data}, tensor{kernel.scales}, amaxFloor"]
    arguments += (program_argument(kernel.program), *starmap(move_argument, _moves_of(kernel).items()))
    return _source(kernel, LINES_NAME, "kThreads", [], definitions, [f"  quantizeLines({', '.join(arguments)});"])


def _moves_of(kernel: BlockKernel | LineKernel) -> dict[int, Move]:
    return {operand: move for operand, move in enumerate(kernel.moves) if move}


def _definitions(kernel: BlockKernel | LineKernel, tile: tuple[int, int], own: Mapping[str, int]) -> Iterator[str]:
    recipe, (steps, (*_, result)) = kernel.recipe, (kernel.program.steps, kernel.program.results)
    numbers = {
        "Rank": kernel.rank,
        "Threads": kernel.threads,
        "Chunk": SUB,
        "FlatGrid": True,
        "Largest": int(LARGEST[recipe.dtype]),
        "PowerOfTwo": recipe.power_of_two,
        **own,
    }
    lists = {"TILE": [*[1] * (kernel.rank - 2), *tile], "GRID_ORDER": range(kernel.rank)[::-1]}
    yield from constants(kernel.wide_indices, numbers, lists)
    computed = steps[unconverted(kernel.program, result)].dtype
    types = {"Computed": computed, "Held": steps[result].dtype, "Fp8": recipe.dtype, "Stored": recipe.scale_dtype}
    yield from (f"using {alias} = {DTYPES[dtype].cuda};" for alias, dtype in types.items())
    yield from move_structs(kernel.program, _moves_of(kernel), {})


def _source(
    kernel: BlockKernel | LineKernel, name: str, bounds: str, own: list[str], definitions: list[str], body: list[str]
) -> Source:
    """`own` declares its last scalars."""
    axes, moves = tuple(range(kernel.rank)), enumerate(kernel.moves)
    scalars = [*scalar_declarations(kernel.program).values(), "float amaxFloor", "long long rows", "long long columns"]
    parameters = {
        **{Parameter("tensor", n, axes): tensor_declaration(n, kernel.rank, move) for n, move in moves},
        **{Parameter("scalar", n): text for n, text in enumerate(scalars + own)},
    }
    lines = [
        "#include <vectors.cuh>",
        *definitions,
        f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(',
        "    " + ",\n    ".join(parameters.values()) + ") {",
        *index_checks(_moves_of(kernel)),
        *body,
        "}\n",
    ]
    # Streaming stores would leave L2 before a neighbour has completed their sectors.
    return Source(name, policy_macros("normal", streams=False), "\n".join(lines), "", tuple(parameters))


def _layouts(kernel: BlockKernel) -> Iterator[str]:
    offsets = {buffer.name: buffer.offset for buffer in kernel.buffers}
    for place, side in enumerate(kernel.sides):
        numbers = {
            "IsCrossing": side.is_crossing,
            "IsAligned": side.is_aligned,
            "SpansRows": side.spans_rows,
            "IsApart": side.is_apart,
            "ScaleVector": side.scale_vector,
            **{f"{use.title()}Offset": offsets.get(f"{side.name} {use}", 0) for use in ("maxima", "factors", "stage")},
        }
        yield from struct(f"Layout{place}", side.name, {}, numbers)


def _quantizer(kernel: BlockKernel) -> str:
    """The first tensor stands in for one that a pass does not have, and never touches."""
    layouts = ", ".join(f"Layout{place}" for place in range(len(kernel.sides)))
    sides = (", ".join(f"tensor{n or 0}" for n in (side.data, side.scales, side.maxima)) for side in kernel.sides)
    members = [*(f"{{{tensors}}}" for tensors in sides), f"tensor{kernel.offsets or 0}", "Index(rows)", "amaxFloor"]
    return f"const Quantizer<{layouts}> quantizer{{{', '.join(members)}}}"

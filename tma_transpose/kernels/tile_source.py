"""Fills in the constants, the moves and the program of tiles.cuh, and gives it an entry point."""

from collections.abc import Iterator

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.kernels.program_source import program_source, scalar_declarations, unconverted
from tma_transpose.kernels.source import HEADERS, Parameter, Source, constants, policy_macros
from tma_transpose.planning.tile_kernel import TileKernel

NAME = "tma_transpose_tiles"


def tile_source(kernel: TileKernel) -> Source:
    offsets = {buffer.operand: buffer.offset for buffer in kernel.buffers}
    numbers = {
        "Rank": kernel.batch_rank + 2,
        "Threads": kernel.threads,
        "Steps": kernel.steps,
        "TileFree": kernel.tile_free,
        "TileSwizzled": kernel.tile_swizzled,
        "Chunk": kernel.chunk,
        "Width": kernel.width,
        "LanesFree": kernel.lanes_free,
        "Interleaved": kernel.interleaved,
        "FlatGrid": not kernel.grid_axes[1],
        "LoadsAhead": kernel.loads_ahead,
        "LoadedBytes": kernel.loaded_bytes,
        "BarrierOffset": offsets.get(None, 0),
        "StoresByTma": any(move.by_tma and move.is_output for move in kernel.moves),
    }
    lists = {"TILE": kernel.tile, "GRID_ORDER": [axis for axes in kernel.grid_axes for axis in reversed(axes)]}
    parameters = _parameters(kernel)
    lines = [
        "#include <vectors.cuh>",
        *program_source(kernel.program),
        *constants(kernel.wide_indices, numbers, lists),
        *_moves(kernel, offsets),
        (HEADERS / "tiles.cuh").read_text(),
        f'extern "C" __global__ void __launch_bounds__(kThreads) {NAME}(',
        "    " + ",\n    ".join(parameters.values()) + ") {",
        f"  transposeTile({', '.join(_arguments(kernel))});",
        "}\n",
    ]
    prelude = policy_macros(kernel.cache_policy, kernel.store_cache_policy, streams=True)
    return Source(NAME, prelude, "\n".join(lines), "", tuple(parameters))


def _moves(kernel: TileKernel, offsets: dict[int | None, int]) -> Iterator[str]:
    program = kernel.program
    results = iter(program.results)
    for operand, move in enumerate(kernel.moves):
        numbers = {
            "IsOutput": move.is_output,
            "ByTma": move.by_tma,
            "IsCrossing": move.is_crossing,
            "Vector": move.vector,
            "HasSwizzledAxis": move.has_swizzled_axis,
            "HasFreeAxis": move.has_free_axis,
        }
        if move.by_tma:
            numbers |= {"SharedOffset": offsets[operand], "RowBytes": kernel.row_bytes(move)}
            numbers |= {"Boxes": kernel.boxes(move)}
        yield f"struct Move{operand} {{  // {move.name}"
        yield f"  using Type = {DTYPES[move.dtype].cuda};"
        if move.is_output:
            yield f"  using Value = {DTYPES[program.steps[unconverted(program, next(results))].dtype].cuda};"
        yield f"  static constexpr int {', '.join(f'k{name} = {int(value)}' for name, value in numbers.items())};"
        yield "};"


def _parameters(kernel: TileKernel) -> dict[Parameter, str]:
    """Each with its declaration. Tensor maps come first, where their alignment needs no padding."""
    axes, moves = tuple(range(kernel.batch_rank + 2)), list(enumerate(kernel.moves))
    return {
        **{Parameter("tensor_map", n): f"const __grid_constant__ TensorMap map{n}" for n, m in moves if m.by_tma},
        **{Parameter("tensor", n, axes): f"const Strided tensor{n}" for n, _ in moves},
        **{Parameter("scalar", n): text for n, text in enumerate(scalar_declarations(kernel.program))},
    }


def _arguments(kernel: TileKernel) -> Iterator[str]:
    yield "tensor0.sizes"
    yield f"Program{{{', '.join(f'scalar{n}' for n in range(len(scalar_declarations(kernel.program))))}}}"
    for n, move in enumerate(kernel.moves):
        yield f"{'Output' if move.is_output else 'Input'}<Move{n}>{{{{tensor{n}{f', &map{n}' * move.by_tma}}}}}"

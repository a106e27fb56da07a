"""Fills in the constants, the moves and the program of tiles.cuh, and gives it an entry point."""

from collections.abc import Iterator

from tma_transpose.kernels.move_source import index_checks, move_argument, move_structs, tensor_declaration
from tma_transpose.kernels.program_source import program_argument, program_source, scalar_declarations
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
        *index_checks(dict(enumerate(kernel.moves))),
        f"  transposeTile({', '.join(_arguments(kernel))});",
        "}\n",
    ]
    prelude = policy_macros(kernel.cache_policy, kernel.store_cache_policy, streams=True)
    return Source(NAME, prelude, "\n".join(lines), "", tuple(parameters))


def _moves(kernel: TileKernel, offsets: dict[int | None, int]) -> Iterator[str]:
    placed = {operand: {"SharedOffset": offset} for operand, offset in offsets.items()}
    for operand, move in enumerate(kernel.moves):
        if move.by_tma:
            placed[operand] |= {"RowBytes": kernel.row_bytes(move), "Boxes": kernel.boxes(move)}
    return move_structs(kernel.program, dict(enumerate(kernel.moves)), placed)


def _parameters(kernel: TileKernel) -> dict[Parameter, str]:
    """Each with its declaration. Tensor maps come first, where their alignment needs no padding."""
    axes, moves = tuple(range(kernel.batch_rank + 2)), list(enumerate(kernel.moves))
    return {
        **{Parameter("tensor_map", n): f"const __grid_constant__ TensorMap map{n}" for n, m in moves if m.by_tma},
        **{Parameter("tensor", n, axes): tensor_declaration(n, len(axes), move) for n, move in moves},
        **{Parameter("scalar", n): text for n, text in scalar_declarations(kernel.program).items()},
    }


def _arguments(kernel: TileKernel) -> Iterator[str]:
    yield "tensor0.sizes"
    yield program_argument(kernel.program)
    yield from (move_argument(operand, move) for operand, move in enumerate(kernel.moves))

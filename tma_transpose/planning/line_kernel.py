"""The kernel that quantizes to the plain layout alone. Each row's block lies in the registers of a few threads."""

from collections.abc import Iterator
from dataclasses import dataclass

from tma_transpose.ir.problem import Program
from tma_transpose.ir.recipes import Recipe
from tma_transpose.planning.block_kernel import SUB
from tma_transpose.planning.gpu import WARP
from tma_transpose.planning.moves import Move
from tma_transpose.planning.plan import Buffer, SharedAccess
from tma_transpose.planning.tile_kernel import maximum_accesses

MAX_LANES, MAX_CHUNKS = 512, SUB
SHARED_THREADS = 128  # where a row takes a warp or less


@dataclass(frozen=True)
class LineKernel:
    """Its axes are [batch..., rows, columns]. A row's `lanes` threads hold `chunks` of 8 elements each."""

    program: Program
    recipe: Recipe
    moves: tuple[Move | None, ...]  # for each operand that the program loads or stores
    data: int  # operands
    scales: int
    offsets: int | None  # where rows past the last count as zeros
    rank: int
    lanes: int
    chunks: int
    wide_indices: bool

    @property
    def threads(self) -> int:
        return self.lanes if self.lanes > WARP else SHARED_THREADS

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads // self.lanes, self.lanes * self.chunks * SUB

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (Buffer("maximum", "scratch", 0, self.threads // WARP * 4),) * (self.lanes > WARP)

    def shared_accesses(self) -> Iterator[SharedAccess]:
        for buffer in self.buffers:
            yield from maximum_accesses(buffer.name, self.threads)

    def describe_moves(self) -> list[str]:
        texts = {operand: move.describe_plainly() for operand, move in enumerate(self.moves) if move}
        texts |= {self.data: "fp8 data: 8-byte stores", self.scales: f"{self.recipe.block} scales"}
        texts |= {} if self.offsets is None else {self.offsets: "offsets: each block reads the last"}
        return [texts.get(operand, "not needed: x is read once") for operand in range(len(self.moves))]

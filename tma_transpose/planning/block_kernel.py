"""The kernel that quantizes: a tile of 128 x 128 for each block, and 8 x 8 of it in each thread's registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import floor_power_of_two
from tma_transpose.ir.parts import Part
from tma_transpose.ir.problem import Program
from tma_transpose.ir.recipes import Recipe
from tma_transpose.planning.gpu import REGISTERS_PER_SM, VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move
from tma_transpose.planning.plan import Buffer, SharedAccess, arena_bytes
from tma_transpose.planning.tile_kernel import maximum_accesses

SIDE, SUB = 128, 8  # every block of a recipe, in both layouts, lies in one such tile or spans whole ones
SUBS = SIDE // SUB
THREADS = SUBS * SUBS
# A plane has a number for each line. These paddings spread every access to it, and to the stage, over all banks.
SECOND_VECTOR_OFFSET = 320  # 8 floats take two vectors
PLANE_BYTES = {2: 272, 4: 592}
STAGE_PITCH = SIDE + SUB

Job = Literal["clear", "measure", "cast"]
OTHER_REGISTERS = 48  # of a thread, beside its loads: 32 of values, and its addresses


@dataclass(frozen=True)
class Side:
    """One layout of the results. Its lines are the tile's rows, or its columns if it is crossing."""

    is_crossing: bool
    is_aligned: bool  # its lines start and end on 8 bytes
    spans_rows: bool  # a scale of it does, so that it goes by group
    is_apart: bool  # each group's data is a matrix of its own
    scale_vector: int  # scales in one store
    data: int | None  # operands
    scales: int | None
    maxima: int | None

    @property
    def name(self) -> str:
        return "crossing" if self.is_crossing else "straight"

    @property
    def is_staged(self) -> bool:
        """Whether its bytes pass through shared memory, to be transposed or shifted."""
        return self.is_crossing or not self.is_aligned


@dataclass(frozen=True)
class BlockKernel:
    """Its axes are [batch..., rows, columns]."""

    job: Job
    program: Program
    recipe: Recipe
    moves: tuple[Move | None, ...]  # for each operand that the program loads or stores
    sides: tuple[Side, ...]
    offsets: int | None  # the operand
    rank: int
    resident_blocks: int  # that its registers have to allow
    wide_indices: bool
    parts: tuple[Part, ...] = ()  # of a join
    has_narrow_warps: bool = False  # each takes half of a tile's columns, and so meets fewer parts

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def held_dtype(self) -> str:
        return self.program.steps[self.program.results[-1]].dtype

    @property
    def blocks_along(self) -> int:
        return SIDE // (self.recipe.extents[1] or SIDE)

    @property
    def _is_square(self) -> bool:
        return self.recipe.extents[0] != 1

    @property
    def _finds_maxima(self) -> bool:
        return self.job == ("measure" if self.recipe.measures_first else "cast")

    @property
    def rows_at_once(self) -> int:
        """Of a sub-tile, that a part loads before it computes them. They share the registers with all parts' values."""
        if not loads_by_rows(self.parts, self.moves):
            return SUB
        spare = REGISTERS_PER_SM // (THREADS * self.resident_blocks) - OTHER_REGISTERS
        loaded = max(sum(registers_of(self.moves[n]) for n in part.program.loads) for part in self.parts)
        return min(floor_power_of_two(spare * SUB // max(loaded, 1)), SUB)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        sizes = {"maximum": THREADS // WARP * 4 * (self._is_square and self._finds_maxima)}
        for side in self.sides:
            if not self._is_square:
                sizes[f"{side.name} maxima"] = SUBS * PLANE_BYTES[ITEMSIZES[self.held_dtype]] * self._finds_maxima
                sizes[f"{side.name} factors"] = self.blocks_along * PLANE_BYTES[4] * (self.job == "cast")
            sizes[f"{side.name} stage"] = SIDE * STAGE_PITCH * (side.is_staged and self.job == "cast")
        buffers: tuple[Buffer, ...] = ()
        for name, size in sizes.items():
            buffers += (Buffer(name, "scratch", arena_bytes(buffers), size),) * bool(size)
        return buffers

    def shared_accesses(self) -> Iterator[SharedAccess]:
        used = {buffer.name for buffer in self.buffers}
        if "maximum" in used:
            yield from maximum_accesses("maximum", THREADS)
        for side in self.sides:
            for kind, is_write, width, addresses in self._accesses(side):
                if (name := f"{side.name} {kind}") in used:
                    yield SharedAccess(name, is_write, width, addresses.reshape(-1, WARP))

    def _accesses(self, side: Side) -> Iterator[tuple[str, bool, int, NDArray[np.int64]]]:
        def steps(count: int) -> NDArray[np.int64]:
            return np.arange(count)[:, None]

        row, column = np.divmod(np.arange(THREADS), SUBS)
        swapped = (row ^ column) & SUBS // 2 * self.has_narrow_warps
        sub_line, sub_along = (place ^ swapped for place in ((column, row) if side.is_crossing else (row, column)))
        lines, size, blocks = np.arange(SIDE), ITEMSIZES[self.held_dtype], self.blocks_along
        yield "maxima", True, VECTOR_BYTES, _in_plane(size, sub_along, sub_line * SUB + steps(size // 2) * 4)
        yield "maxima", False, size, _in_plane(size, steps(SUBS), lines)
        yield "factors", True, 4, _in_plane(4, steps(blocks), lines)
        yield "factors", False, VECTOR_BYTES, _in_plane(4, sub_along * blocks // SUBS, sub_line * SUB + steps(2) * 4)
        yield "stage", True, SUB, (steps(SUB) * SUBS + sub_line) * STAGE_PITCH + sub_along * SUB
        staged = (row * SUB + steps(SUB)) * STAGE_PITCH
        yield "stage", False, SUB, staged + column * SUB
        if not side.is_aligned:
            yield "stage", False, SUB, staged + column * SUB + SUB
            yield "stage", False, 1, staged + np.where(column < SUB, column, SIDE - SUBS + column)

    def describe_moves(self) -> list[str]:
        texts = {operand: move.describe_plainly() for operand, move in enumerate(self.moves) if move}
        for side in self.sides:
            way = "transposed in shared memory, " * side.is_crossing + "shifted " * (not side.is_aligned)
            texts |= {
                operand: text
                for operand, text in (
                    (side.data, f"fp8 data: {way}8-byte stores"),
                    (side.scales, f"{self.recipe.block} scales"),
                    (side.maxima, "maxima: cleared, raised in a first pass, and read in the second"),
                )
                if operand is not None
            }
        return [texts.get(operand, "offsets: searched by each block") for operand in range(len(self.moves))]


def _in_plane(itemsize: int, plane: NDArray[np.int64], line: NDArray[np.int64]) -> NDArray[np.int64]:
    vector, place = np.divmod(line % SUB * itemsize, VECTOR_BYTES)
    return np.asarray(
        plane * PLANE_BYTES[itemsize] + vector * SECOND_VECTOR_OFFSET + line // SUB * VECTOR_BYTES + place
    )


def registers_of(move: Move | None) -> int:
    """For a whole sub-tile. What is broadcast takes few."""
    is_whole = move and move.has_swizzled_axis and move.has_free_axis and move.role == "values"
    return SUB * SUB // move.vector * max(move.vector * move.itemsize // 4, 1) if move and is_whole else 0


def loads_by_rows(parts: Sequence[Part], moves: Sequence[Move | None]) -> bool:
    """Whether it is a join that may load some of a sub-tile's rows at a time. A load down a column has all of them."""
    loads = (moves[place] for part in parts for place in part.program.loads)
    return len(parts) > 1 and not any(move and move.is_crossing and move.has_free_axis for move in loads)

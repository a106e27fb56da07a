"""The first phase of a run kernel whose inputs no linear copy can bring in.

Threads load them in their own order, compute, and write the values to shared memory, as if a copy had put them there.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tma_transpose.ir.integers import ceil_div, round_up
from tma_transpose.ir.parts import Part
from tma_transpose.ir.problem import Program
from tma_transpose.planning.gpu import VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move

Indices = TypeVar("Indices", int, NDArray[np.int64])


@dataclass(frozen=True)
class Fill:
    """A thread's sub-tile has `rows` rows, `row_step` apart, of `chunk` neighbours along the first axis of `order`."""

    program: Program  # it loads the problem's operands. Its results are the kernel's last loads, and then the amaxes.
    parts: tuple[Part, ...]
    moves: tuple[tuple[int, Move], ...]  # by operand: the inputs, and then the amaxes
    vectors: tuple[int, ...]  # elements in one shared store of each result
    order: tuple[int, ...]  # the axes as the lanes take them
    folded: tuple[int, ...]  # the first of those, and the axes that it stands for as well
    extents: tuple[int, ...]  # of the loaded tile, along each axis of the problem, once folded
    chunk: int
    unit: int  # it divides the chunk, and so many neighbours lie inside the tensor together or not at all
    lead: int  # the chunks start so many elements before the tile, which its extents include
    row_axis: int
    rows: int
    row_step: int  # the least that leaves a warp its neighbours
    steady: tuple[int, ...]  # windows that change along the rows so seldom that a thread looks for the change

    @property
    def counts(self) -> tuple[int, ...]:
        """Of sub-tiles, along each axis of the problem."""
        groups = ceil_div(self.extents[self.row_axis], self.rows * self.row_step)
        lengths = (groups * self.row_step if axis == self.row_axis else n for axis, n in enumerate(self.extents))
        return tuple(ceil_div(n, self.chunk) if axis == self.order[0] else n for axis, n in enumerate(lengths))

    @property
    def sub_tiles(self) -> int:
        return prod(self.counts)

    @property
    def loads_at_once(self) -> bool:
        """Whole vectors gain up to 15% by it on an H200. Single elements take a register each, and lose."""
        return any(move.access_bytes == VECTOR_BYTES for _, move in self.moves)

    def first_index(self, axis: int, place: Indices) -> Indices:
        """Of the sub-tile at that place along the axis."""
        index = place * (self.chunk if axis == self.order[0] else 1)
        return index + index // self.row_step * (self.rows - 1) * self.row_step * (axis == self.row_axis)

    @property
    def last_firsts(self) -> tuple[int, ...]:
        return tuple(self.first_index(axis, count - 1) for axis, count in enumerate(self.counts))

    def stored_indices(self, vector: int) -> Iterator[NDArray[np.int64]]:
        """Along each axis, by [row, access, sub-tile]. Past the extents where a lane is idle."""
        numbers = range(round_up(self.sub_tiles, WARP))
        row, column, rest = np.ix_(range(self.rows), range(0, self.chunk, vector), numbers)
        indices = {}
        for axis in self.order:
            rest, place = np.divmod(rest, self.counts[axis])
            indices[axis] = self.first_index(axis, place) + row * self.row_step * (axis == self.row_axis)
        indices[self.order[0]] = indices[self.order[0]] + column + rest * self.extents[self.order[0]]
        return (indices.get(axis, 0 * rest) for axis in range(len(self.extents)))

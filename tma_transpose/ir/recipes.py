"""The ways to quantize a matrix to fp8, and the tensors that each stores. Sizes may be symbolic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tma_transpose.ir.integers import ceil_div, round_up

WHOLE = 0  # a block that spans its axis
# A line is a row of the layout that is stored: of x, or of its transpose. A block is (lines, elements along a line).
BLOCKS = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE), "1x128": (1, 128), "128x128": (128, 128), "1x32": (1, 32)}
LAYOUTS = {"both": (False, True), "plain": (False,), "transposed": (True,)}  # whether each is transposed
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
SWIZZLE_TILE = (128, 4)  # scales in Blackwell's tile of 512 bytes
CUT_BLOCK = "with block=(1, 128), each of the offsets must be a multiple of 128, or the last row"
SCALE_PITCH = 4  # GEMMs load float32 scales by TMA, in units of 16 bytes

# Maxima that span shards are reduced between a call that measures them and a call that casts.
Phase = Literal["all", "measure", "cast"]
Shape = tuple[int, ...]


def spelling_of(block: str) -> str | tuple[int, int]:
    """As `quantize` takes it."""
    return BLOCKS[block] if all(BLOCKS[block]) else block


@dataclass(frozen=True)
class Recipe:
    block: str
    dtype: str
    layouts: str = "both"
    power_of_two: bool = False
    pad_to: int = 1
    swizzle: bool = False
    phase: Phase = "all"
    # Zeros that follow each group of tokens in the transposed data. Any group can then be widened to a multiple of it.
    # Rows past the last group then count as zeros.
    gap: int = 0

    @property
    def extents(self) -> tuple[int, int]:
        return BLOCKS[self.block]

    @property
    def transposed(self) -> tuple[bool, ...]:
        return LAYOUTS[self.layouts]

    @property
    def measures_first(self) -> bool:
        """Whether a block is larger than any tile, so that its maximum takes a pass of its own."""
        return self.extents[1] == WHOLE

    @property
    def scale_dtype(self) -> str:
        return "float8_e8m0fnu" if self.block == "1x32" else "float32"

    @property
    def has_column_major_scales(self) -> bool:
        return self.block == "1x128"

    def sets_groups_apart(self, transposed: bool) -> bool:
        """Whether, with offsets, each group's data is a contiguous matrix of its own."""
        return transposed and not self.measures_first

    def token_extent(self, transposed: bool) -> int:
        """How many rows of x a block spans."""
        return self.extents[int(transposed)]

    def data_shape(self, shape: Sequence[int], transposed: bool) -> Shape:
        *batch, rows, columns = shape
        rows = round_up(rows, self.pad_to)
        return (*batch, columns, rows) if transposed else (*batch, rows, columns)

    def scale_shape(self, shape: Sequence[int], transposed: bool, groups: int | None) -> Shape:
        """A scale that would span groups of tokens has one for each, along a first axis."""
        *batch, lines, length = self.data_shape(shape, transposed)
        if groups is not None and self.token_extent(transposed) == WHOLE:
            batch = [groups]
        down, across = self.extents
        return *batch, ceil_div(lines, down) if down else 1, ceil_div(length, across) if across else 1

    def stored_scale_shape(self, shape: Sequence[int], transposed: bool, groups: int | None) -> Shape:
        """With its padding, and in the order of memory."""
        *batch, down, across = self.scale_shape(shape, transposed, groups)
        if self.swizzle:
            return *batch, round_up(down, SWIZZLE_TILE[0]), round_up(across, SWIZZLE_TILE[1])
        if self.has_column_major_scales:
            return *batch, across, round_up(down, SCALE_PITCH)
        return *batch, down, round_up(across, SCALE_PITCH) if self.block == "128x128" else across

    @property
    def measured_layouts(self) -> tuple[bool, ...]:
        """Those with maxima in memory. A whole matrix has the same one both ways."""
        return self.transposed[: 1 if self.block == "tensor" else 2] if self.measures_first else ()

    def maxima(self, shape: Sequence[int], groups: int | None) -> list[tuple[Shape, str]]:
        """Each holds a float32's bits. As integers they are in order, with NaN the largest."""
        return [(self.scale_shape(shape, transposed, groups), "int32") for transposed in self.measured_layouts]

    def results(self, shape: Sequence[int], groups: int | None) -> list[tuple[Shape, str]]:
        """The shape and dtype of each dense tensor that a call returns: data and scales for each layout, or maxima."""
        if self.phase == "measure":
            return self.maxima(shape, groups)
        stored = []
        for transposed in self.transposed:
            *lines, length = self.data_shape(shape, transposed)
            stored.append(
                ((*lines, length + (self.gap * groups if transposed and groups is not None else 0)), self.dtype)
            )
            stored.append((self.stored_scale_shape(shape, transposed, groups), self.scale_dtype))
        return stored

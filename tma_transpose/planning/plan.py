"""The one description of a kernel and its launch. The schedule, the validators and `explain` all read it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tma_transpose.ir.problem import Problem
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.tensor_map import TensorMap

BARRIER_BYTES = 8


@dataclass(frozen=True)
class Buffer:
    """A piece of the dynamic shared-memory arena."""

    name: str
    use: str  # "tile" for a tensor box, "run" for a linear copy, "barrier", or "scratch" that only threads touch
    offset: int
    size: int
    swizzle: int = 0
    operand: int | None = None

    @property
    def alignment(self) -> int:
        """What the hardware needs. A swizzle's pattern repeats every 8 rows."""
        return 8 * self.swizzle or {"tile": 128, "run": 16, "scratch": 16, "barrier": BARRIER_BYTES}[self.use]


@dataclass(frozen=True)
class SharedAccess:
    """Every execution of one shared-memory instruction in a block with a full tile."""

    name: str
    is_write: bool
    width: int  # bytes for each lane
    addresses: NDArray[np.int64]  # [execution, lane]; -1 for an idle lane


class Kernel(Protocol):
    """What is compiled. It is frozen and holds no shapes, so that many shapes share it."""

    def __hash__(self) -> int: ...

    @property
    def threads(self) -> int: ...

    @property
    def wide_indices(self) -> bool: ...

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """Packed as tightly as their alignments allow."""

    def shared_accesses(self) -> Iterator[SharedAccess]: ...

    def describe_moves(self) -> list[str]:
        """How each operand moves."""


@dataclass(frozen=True)
class Plan:
    problem: Problem  # over the kernel's own axes
    params: TransposeParams
    gpu: Gpu
    kernel: Kernel
    grid: tuple[int, int, int]
    tensor_maps: tuple[TensorMap | None, ...]  # for each operand
    notes: tuple[str, ...] = ()  # why operands are not moved by a tensor map
    earlier: tuple["Plan", ...] = ()  # launched first, on the same operands

    @property
    def passes(self) -> tuple["Plan", ...]:
        return *self.earlier, self

    @property
    def shared_bytes(self) -> int:
        """What a launch requests: more than the buffers take, where that caps the resident blocks."""
        cap, needed = self.params.resident_blocks, arena_bytes(self.kernel.buffers)
        if cap is None or self.gpu.resident_blocks(self.kernel.threads, needed, registers=8) <= cap:
            return needed
        return self.gpu.shared_bytes_to_admit(cap)


def arena_bytes(buffers: Sequence[Buffer]) -> int:
    return max((buffer.offset + buffer.size for buffer in buffers), default=0)

"""The kernel for plain copies whose rows TMA cannot address, or which are too short to tile.

A block's tile spans any number of axes. It enters shared memory as runs of contiguous bytes, each
widened to 16-byte bounds, and leaves as aligned 16-byte vectors gathered element by element.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

import numpy as np

from tma_transpose.ir.integers import ceil_div, round_up
from tma_transpose.planning.gpu import VECTOR_BYTES, WARP
from tma_transpose.planning.plan import BARRIER_BYTES, Buffer, SharedAccess


@dataclass(frozen=True)
class RunKernel:
    """Its axes are in the output's order, so the last is the output's innermost."""

    itemsize: int
    tile: tuple[int, ...]
    # Elements loaded before the tile's start. They let a store begin on the sector that holds its first element.
    halo: tuple[int, ...]
    input_order: tuple[int, ...]  # innermost first
    load_rank: int  # how many of those axes one loaded run spans
    store_rank: int  # how many of the last axes one stored run spans
    store_granule: int  # the bytes to which a stored run's start is rounded down; 0 where it is aligned as it is
    shift_step: int  # elements: every run is shifted by a multiple of this, which divides a vector
    ragged_end: bool  # the input may end off a 16-byte bound
    wide_indices: bool

    # Bytes. Each equals the input's pitch modulo 16, so that a run lands with the alignment that it had.
    shared_strides: tuple[int, ...] = ()
    skew: int = 0  # bytes after each vector's worth of the last axis, which spread a warp's gather over the banks
    load_rows: int = 0  # a loaded run's extent along its outermost axis
    load_vectors: int = 0  # the most 16-byte pieces that it touches

    bulk: bool = False  # one linear bulk copy for each run, in place of 16-byte asynchronous copies
    grid_order: tuple[int, ...] = ()  # the axes that have several tiles, the fastest first
    flat_grid: bool = False  # x counts them all. Otherwise x and y count one each, which spares two divisions.
    threads: int = 0
    cache_policy: str = "normal"

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def loaded(self) -> tuple[int, ...]:
        return tuple(extent + halo for extent, halo in zip(self.tile, self.halo, strict=True))

    @property
    def load_runs(self) -> int:
        last, *outer = self.input_order[self.load_rank - 1 :]
        return ceil_div(self.loaded[last], self.load_rows) * prod(self.loaded[axis] for axis in outer)

    @property
    def store_runs(self) -> int:
        return prod(self.tile[: -self.store_rank])

    @property
    def store_vectors(self) -> int:
        """In one run. With no halo, a shifted run needs more to reach its own end."""
        slack = self.store_granule - self.shift_step * self.itemsize if self.store_granule and not any(self.halo) else 0
        return ceil_div(prod(self.tile[-self.store_rank :]) * self.itemsize + slack, VECTOR_BYTES)

    @property
    def store_group(self) -> int:
        """Neighbouring lanes write this many vectors of one run: a cache line, where the run divides into lines."""
        return 8 if self.store_vectors % 8 == 0 else self.store_vectors

    @property
    def jump_steps(self) -> tuple[int, ...]:
        """Within a vector, a skew, and then each inner axis of a stored run, can end only at a multiple of its step."""
        inner = self.tile[len(self.tile) - self.store_rank + 1 :][::-1]
        step = gcd(self.shift_step, max(self.halo) * prod(inner))
        return gcd(step, *inner[:1]), *(gcd(step, prod(inner[: place + 1])) for place in range(len(inner)))

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        last = sum((extent - 1) * stride for extent, stride in zip(self.loaded, self.shared_strides, strict=True))
        last += (self.loaded[-1] - 1) // self.vector * self.skew
        tile = Buffer("input 0", "run", 0, round_up(last + VECTOR_BYTES, VECTOR_BYTES))
        return (tile, Buffer("barrier", "barrier", tile.size, BARRIER_BYTES)) if self.bulk else (tile,)

    def shared_accesses(self) -> Iterator[SharedAccess]:
        """The gather of a tile whose runs all start aligned. Other shifts move the conflicts about."""
        count = self.store_runs * self.store_vectors
        item = np.arange(round_up(count, WARP))[:, None]
        rest, in_group = np.divmod(item, self.store_group)
        group, run = np.divmod(rest, self.store_runs)
        position = (group * self.store_group + in_group) * self.vector + np.arange(self.vector)
        active = (item < count) & (position < prod(self.tile[-self.store_rank :]))
        rank, addresses = len(self.tile), np.zeros_like(position)
        for axis in self.input_order:
            if axis < rank - self.store_rank:
                run, index = np.divmod(run, self.tile[axis])
            else:
                index = position // prod(self.tile[axis + 1 :]) % self.tile[axis] + self.halo[axis]
            addresses += index * self.shared_strides[axis] + (index // self.vector * self.skew) * (axis == rank - 1)
        by_lane = np.where(active, addresses, -1).reshape(-1, WARP, self.vector).swapaxes(1, 2)
        yield SharedAccess("input 0", False, self.itemsize, by_lane.reshape(-1, WARP))

    def describe_moves(self) -> list[str]:
        how = "linear bulk copies" if self.bulk else "16-byte asynchronous copies"
        shift = f", each shifted to a {self.store_granule}-byte bound" if self.store_granule else ""
        return [
            f"{self.load_runs} runs of up to {self.load_vectors * VECTOR_BYTES} bytes by {how}",
            f"{self.store_runs} runs of {self.store_vectors} 16-byte stores{shift}",
        ]

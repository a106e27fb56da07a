"""The kernel for tensors whose rows TMA cannot address, or which are too short to tile.

A block's tile spans any number of axes. Each input's part of it enters shared memory as runs of contiguous bytes,
widened to 16-byte bounds, or through a Fill. Each output leaves as aligned 16-byte vectors, whose operands are
gathered from there.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from numpy.typing import NDArray

from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import ceil_div, round_up
from tma_transpose.ir.problem import Program
from tma_transpose.planning.fill import Fill
from tma_transpose.planning.gpu import LINE_BYTES, VECTOR_BYTES, WARP
from tma_transpose.planning.plan import BARRIER_BYTES, Buffer, SharedAccess, arena_bytes
from tma_transpose.planning.tile_kernel import maximum_accesses

LINE_VECTORS = LINE_BYTES // VECTOR_BYTES


@dataclass(frozen=True)
class Load:
    """One input's way into shared memory. One with no axes stays in a register."""

    name: str
    dtype: str
    order: tuple[int, ...]  # its axes, innermost first
    extents: tuple[int, ...]  # along each axis of the tile, with the halo; 1 where it is broadcast
    # Bytes. Each equals the input's pitch modulo 16, so that a run lands with the alignment that it had.
    shared_strides: tuple[int, ...]
    rank: int = 0  # how many of its axes one run spans
    rows: int = 0  # a run's extent along its outermost axis
    vectors: int = 0  # the most 16-byte pieces that a run touches
    # Along this axis 16 bytes follow each period, which spread a warp's gather over the banks.
    skew_axis: int = -1
    skew_period: int = 1
    ragged_end: bool = False  # it may end off a 16-byte bound
    # Many blocks read it at once, as a bias. Unless it passes L1 they queue at its lines, down to 20% of copy speed.
    is_repeated: bool = False
    is_filled: bool = False  # by the threads, and not by a copy
    first_byte: int = 0  # a filled one lies as a dense tensor would that starts there
    shifting_rank: int = 0  # and so many of its axes move a row within 16 bytes

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def runs(self) -> int:
        if not self.order:
            return 0
        last, *outer = self.order[self.rank - 1 :]
        return ceil_div(self.extents[last], self.rows) * prod(self.extents[axis] for axis in outer)

    def shared_offset(self, axis: int, index: NDArray[np.int64] | int) -> NDArray[np.int64] | int:
        return index * self.shared_strides[axis] + index // self.skew_period * VECTOR_BYTES * (axis == self.skew_axis)


@dataclass(frozen=True)
class Store:
    """One output's way out."""

    name: str
    dtype: str
    order: tuple[int, ...]  # the axes that one run spans, innermost first
    extents: tuple[int, ...]  # along those
    across: tuple[int, ...]  # the other axes, in the order in which lanes take them
    granule: int  # the bytes to which a run's start is rounded down; 0 where it is aligned as it is
    shift_step: int  # elements: every run is shifted by a multiple of this, which divides a vector
    # Rows before the tile's start that it writes too. They let it begin on the sector that holds its first element.
    halo: int
    # For each load whose elements lie side by side as a vector's do, their alignment in bytes. 0 for the others.
    alignments: tuple[int, ...] = ()
    lanes: int = 0  # in a group, where they are not the usual number
    spacing: int = 1  # neighbouring groups take runs so far apart

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def vectors(self) -> int:
        """In one run. With no halo, a shifted run needs more to reach its own end."""
        slack = self.granule - self.shift_step * self.itemsize if self.granule and not self.halo else 0
        return ceil_div(prod(self.extents) * self.itemsize + slack, VECTOR_BYTES)

    @property
    def group(self) -> int:
        """Neighbouring lanes write this many vectors of one run: a cache line, where the run divides into lines."""
        return self.lanes or (LINE_VECTORS if self.vectors % LINE_VECTORS == 0 else self.vectors)

    @property
    def slots(self) -> int:
        """The lanes that one run takes. Those past its last vector are idle."""
        return round_up(self.vectors, self.group)

    @property
    def lane_step(self) -> tuple[int, int]:
        """The place of the axis along which neighbouring lanes lie apart, and how far."""
        place, step = 0, self.vector
        while place + 1 < len(self.order) and step % self.extents[place] == 0 and step > self.extents[place]:
            place, step = place + 1, step // self.extents[place]
        return place, step


@dataclass(frozen=True)
class RunKernel:
    program: Program
    tile: tuple[int, ...]
    halo: tuple[int, ...]  # elements loaded before the tile's start
    loads: tuple[Load, ...]
    stores: tuple[Store, ...]
    wide_indices: bool

    bulk: bool = False  # one linear bulk copy for each run, in place of 16-byte asynchronous copies
    grid_order: tuple[int, ...] = ()  # the axes that have several tiles, the fastest first
    flat_grid: bool = False  # x counts them all. Otherwise x and y count one each, which spares two divisions.
    threads: int = 0
    cache_policy: str = "normal"
    fill: Fill | None = None

    @property
    def operands(self) -> int:
        """How many the problem has."""
        own = sum(not load.is_filled for load in self.loads) + len(self.stores)
        return own + (len(self.fill.moves) if self.fill else 0)

    @property
    def plain_operands(self) -> tuple[list[int], list[int]]:
        """The problem's operand for each load that is copied, and for each store."""
        others = dict(self.fill.moves if self.fill else ())
        plain = [operand for operand in range(self.operands) if operand not in others]
        return plain[: -len(self.stores)], plain[-len(self.stores) :]

    @property
    def amaxes(self) -> list[str]:
        return [move.name for _, move in self.fill.moves if move.is_amax] if self.fill else []

    def runs_of(self, store: Store) -> int:
        return prod(self.tile[axis] for axis in store.across)

    @property
    def most_vectors(self) -> int:
        return max(self.runs_of(store) * store.slots for store in self.stores)

    def jump_steps(self, store: Store) -> tuple[int, ...]:
        """Within a vector, a skew, and then each inner axis of a run, can end only at a multiple of its step."""
        inner, skewed = store.extents[:-1], store.lane_step[0]
        step = gcd(store.shift_step, self.halo[store.order[-1]] * prod(inner))
        ends = [gcd(step, prod(inner[: place + 1])) for place in range(len(inner))]
        return [*ends, step][skewed], *ends

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        buffers: tuple[Buffer, ...] = ()
        for place, load in enumerate(self.loads):
            last = sum(load.shared_offset(axis, load.extents[axis] - 1) for axis in load.order)
            is_overread = any(0 < store.alignments[place] < VECTOR_BYTES for store in self.stores)
            size = round_up(int(last) + VECTOR_BYTES, VECTOR_BYTES) + VECTOR_BYTES * is_overread
            buffers += (Buffer(load.name, "run", arena_bytes(buffers), size, operand=place),) * bool(load.order)
        for name in self.amaxes:
            buffers += (
                Buffer(name, "scratch", arena_bytes(buffers), round_up(self.threads // WARP * 4, VECTOR_BYTES)),
            )
        return (*buffers, Buffer("barrier", "barrier", arena_bytes(buffers), BARRIER_BYTES)) if self.bulk else buffers

    def shared_accesses(self) -> Iterator[SharedAccess]:
        """Of a tile whose runs all start aligned, and that lies in one part. Other shifts move the conflicts about."""
        if self.fill:
            yield from self._fills(self.fill)
        for name in self.amaxes:
            yield from maximum_accesses(name, self.threads)
        yield from self._gathers()

    def _fills(self, fill: Fill) -> Iterator[SharedAccess]:
        for load, vector in zip((load for load in self.loads if load.is_filled), fill.vectors, strict=True):
            indices = np.broadcast_arrays(*fill.stored_indices(vector))
            addresses = sum(load.shared_offset(axis, index) for axis, index in enumerate(indices))
            is_active = np.all([index < extent for index, extent in zip(indices, fill.extents, strict=True)], 0)
            is_active &= indices[fill.order[0]] + vector > fill.lead
            addresses -= fill.lead * load.itemsize // VECTOR_BYTES * VECTOR_BYTES
            yield SharedAccess(
                load.name, True, vector * load.itemsize, np.where(is_active, addresses, -1).reshape(-1, WARP)
            )

    def _gathers(self) -> Iterator[SharedAccess]:
        for store, read in zip(self.stores, self.program.loads_of_results, strict=True):
            count = self.runs_of(store) * store.slots
            item = np.arange(round_up(count, WARP))[:, None]
            rest, in_group = np.divmod(item, store.group)
            group, run = np.divmod(rest, self.runs_of(store))
            turn, run = np.divmod(run, self.runs_of(store) // store.spacing)
            run = run * store.spacing + turn
            position = (group * store.group + in_group) * store.vector + np.arange(store.vector)
            active, indices = (item < count) & (position < prod(store.extents)), {}
            for axis in store.order:
                position, indices[axis] = np.divmod(position, self.tile[axis])
            for axis in store.across:
                run, indices[axis] = np.divmod(run, self.tile[axis])
            for place in (place for place in sorted(read) if self.loads[place].order):
                load, width = self.loads[place], self.loads[place].itemsize
                addresses = sum(load.shared_offset(axis, index + self.halo[axis]) for axis, index in indices.items())
                addresses = np.where(active, addresses, -1)
                if alignment := store.alignments[place]:
                    length = store.vector * load.itemsize
                    width, first = min(length, VECTOR_BYTES), addresses[:, :1]
                    words = np.arange(length // width + (alignment < width))
                    addresses = np.where(first < 0, -1, (first // width + words) * width)
                elif not any(load.shared_strides[axis] for axis in store.order):
                    addresses = addresses[:, :1]
                by_lane = addresses.reshape(-1, WARP, addresses.shape[1]).swapaxes(1, 2)
                yield SharedAccess(load.name, False, width, by_lane.reshape(-1, WARP))

    def describe_moves(self) -> list[str]:
        loads = (self._describe(load) for load in self.loads if not load.is_filled)
        shifts = (f", each shifted to a {store.granule}-byte bound" * bool(store.granule) for store in self.stores)
        pairs = zip(self.stores, shifts, strict=True)
        plain = iter([*loads, *(f"{self.runs_of(s)} runs of {s.vectors} 16-byte stores{shift}" for s, shift in pairs)])
        filled = dict(self.fill.moves if self.fill else ())
        return [filled[n].describe_plainly() if n in filled else next(plain) for n in range(self.operands)]

    def _describe(self, load: Load) -> str:
        if not load.order:
            return "one plain load"
        by_vectors = "16-byte asynchronous copies" + ", kept in L1" * load.is_repeated
        how = "linear bulk copies" if self.bulk and not load.is_repeated else by_vectors
        return f"{load.runs} runs of up to {load.vectors * VECTOR_BYTES} bytes by {how}"

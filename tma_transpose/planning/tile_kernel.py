"""The kernel that carries a program: a 2-D tile for each block, and a sub-tile in each thread's registers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tma_transpose.ir.integers import round_up
from tma_transpose.ir.problem import Program
from tma_transpose.planning.gpu import LINE_BYTES, VECTOR_BYTES, WARP
from tma_transpose.planning.moves import Move
from tma_transpose.planning.plan import BARRIER_BYTES, Buffer, SharedAccess, arena_bytes

AHEAD_BYTES_PER_THREAD = 256  # 64 registers


def maximum_accesses(name: str, threads: int) -> Iterator[SharedAccess]:
    """Those of `blockMaximum`: each warp writes a word, and reads them all."""
    warp, lane = np.ix_(range(threads // WARP), range(WARP))
    yield SharedAccess(name, True, 4, np.where(lane == 0, warp * 4, -1))
    yield SharedAccess(name, False, 4, warp * 0 + lane % (threads // WARP) * 4)


@dataclass(frozen=True)
class TileKernel:
    """Its axes are [batch..., swizzled, free]."""

    program: Program
    moves: tuple[Move, ...]
    batch_rank: int
    tile_free: int
    tile_swizzled: int
    chunk: int  # the sub-tile along the free axis
    width: int  # the sub-tile along the swizzled axis
    lanes_free: int
    threads: int
    # A thread's rows are `chunk` apart from its neighbour's, so they would share a swizzle phase, and banks.
    # Interleaving has TMA lay the tile out as [chunk, chunks], which puts them side by side.
    interleaved: bool
    grid_axes: tuple[tuple[int, ...], ...]  # the axes whose tiles x, y and z count, outermost first
    cache_policy: str
    store_cache_policy: str
    wide_indices: bool

    @property
    def lanes_swizzled(self) -> int:
        return WARP // self.lanes_free

    @property
    def tile(self) -> tuple[int, ...]:
        return *[1] * self.batch_rank, self.tile_swizzled, self.tile_free

    @property
    def steps(self) -> int:
        """How many sub-tiles each thread takes."""
        return self.tile_free * self.tile_swizzled // (self.chunk * self.width * self.threads)

    @property
    def loads_ahead(self) -> bool:
        """Whether registers allow all plain loads to be in flight together, and with the TMA loads."""
        plain = sum(self.tile_bytes(move) for move in self.moves if not move.is_output and not move.by_tma)
        return plain <= AHEAD_BYTES_PER_THREAD * self.threads

    @property
    def loaded_bytes(self) -> int:
        """What TMA brings in, and the barrier waits for."""
        return sum(self.tile_bytes(move) for move in self.moves if not move.is_output and move.by_tma)

    def row_bytes(self, move: Move) -> int:
        """The width of a TMA box. A crossing tile wider than a swizzle is cut into several."""
        if move.is_crossing:
            return min(self.tile_swizzled * move.itemsize, LINE_BYTES)
        return self.tile_free * move.itemsize

    def swizzle(self, move: Move) -> int:
        return self.row_bytes(move) if move.is_crossing and self.row_bytes(move) > VECTOR_BYTES else 0

    def boxes(self, move: Move) -> int:
        return self.tile_swizzled * move.itemsize // self.row_bytes(move) if move.is_crossing else 1

    def box(self, move: Move) -> tuple[int, ...]:
        row = self.row_bytes(move) // move.itemsize
        if not move.is_crossing:
            return row, self.tile_swizzled
        return (row, self.tile_free // self.chunk, self.chunk) if self.interleaved else (row, self.tile_free)

    def tile_bytes(self, move: Move) -> int:
        return self.tile_free * self.tile_swizzled * move.itemsize

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        staged = [(operand, move) for operand, move in enumerate(self.moves) if move.by_tma]
        buffers: tuple[Buffer, ...] = ()
        for operand, move in sorted(staged, key=lambda pair: -self.swizzle(pair[1])):
            offset = round_up(arena_bytes(buffers), 8 * self.swizzle(move) or LINE_BYTES)
            buffers += (Buffer(move.name, "tile", offset, self.tile_bytes(move), self.swizzle(move), operand),)
        if not all(move.is_output for _, move in staged):
            buffers += (Buffer("barrier", "barrier", arena_bytes(buffers), BARRIER_BYTES),)
        for operand, move in enumerate(self.moves):
            if move.is_amax:
                offset = round_up(arena_bytes(buffers), VECTOR_BYTES)
                buffers += (Buffer(move.name, "scratch", offset, self.threads // WARP * 4, operand=operand),)
        return buffers

    def shared_accesses(self) -> Iterator[SharedAccess]:
        # Sub-tiles are dealt to lanes, then to warps and loop iterations, the free axis first each time.
        warps_free = self.tile_free // (self.chunk * self.lanes_free)
        warps = np.arange(self.steps * self.threads // WARP)
        warp, down, across, lane = np.ix_(warps, range(self.width), range(self.chunk), range(WARP))
        chunk_index = warp % warps_free * self.lanes_free + lane % self.lanes_free
        swizzled = (warp // warps_free * self.lanes_swizzled + lane // self.lanes_free) * self.width + down
        free = chunk_index * self.chunk + across
        for move in self.moves:
            if move.is_amax:
                yield from maximum_accesses(move.name, self.threads)
            if not move.by_tma:
                continue
            if move.is_crossing:
                row = across * (self.tile_free // self.chunk) + chunk_index if self.interleaved else free
                box, column = np.divmod(swizzled * move.itemsize, self.row_bytes(move))
                linear = (box * self.tile_free + row) * self.row_bytes(move) + column
                phase = linear // LINE_BYTES % (self.row_bytes(move) // VECTOR_BYTES)
                addresses = (linear ^ phase * VECTOR_BYTES)[:, :: move.vector]
            else:
                addresses = ((swizzled * self.tile_free + free) * move.itemsize)[:, :, :: move.vector]
            yield SharedAccess(move.name, move.is_output, move.vector * move.itemsize, addresses.reshape(-1, WARP))

    def describe_moves(self) -> list[str]:
        return [self._describe(move) for move in self.moves]

    def _describe(self, move: Move) -> str:
        if not move.by_tma:
            return move.describe_plainly()
        verb, accesses = "store" if move.is_output else "load", f"{move.vector * move.itemsize}-byte"
        swizzle = f"{self.swizzle(move)}-byte swizzle" if self.swizzle(move) else "no swizzle"
        box = "x".join(map(str, self.box(move)))
        return f"TMA {verb}, {self.boxes(move)} x box {box}, {swizzle}, {accesses} shared accesses"

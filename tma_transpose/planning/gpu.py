"""The cards that have TMA, and the limits that they share."""

from dataclasses import dataclass

from tma_transpose.errors import Unsupported
from tma_transpose.ir.integers import round_up
from tma_transpose.ir.windows import MAX_ALIGNMENT

WARP = 32
WORD_BYTES = 4  # the width of a bank of shared memory
VECTOR_BYTES = MAX_ALIGNMENT  # the widest access of one thread, and TMA's unit of alignment
SECTOR_BYTES = 32  # the unit in which L2 reads and writes memory
LINE_BYTES = 128  # a cache line, a row of shared-memory banks, and the widest swizzle
MAX_THREADS_PER_BLOCK = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
RESERVED_SHARED_BYTES = 1024  # what the driver takes for each resident block
REGISTERS_PER_SM = 64 * 1024


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    bytes_per_second: float  # its memory's peak; 0 where the card does not say
    l2_bytes: int
    shared_bytes_per_sm: int = 228 * 1024
    threads_per_sm: int = 2048

    @property
    def has_tma(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def architecture(self) -> str:
        return "sm_{}{}a".format(*self.capability)

    @property
    def bytes_per_sm_second(self) -> float:
        """One SM's share of the memory's peak. An H100's stands in where that is unknown."""
        return self.bytes_per_second / self.multiprocessors or H100.bytes_per_sm_second

    @property
    def blocks_per_sm(self) -> int:
        """32 on cards with 2,048 threads an SM, and 24 on sm_120 and sm_121, which have 1,536."""
        return self.threads_per_sm // (2 * WARP)

    @property
    def shared_bytes_per_block(self) -> int:
        return self.shared_bytes_per_sm - RESERVED_SHARED_BYTES

    def resident_blocks(self, threads: int, shared_bytes: int, registers: int = 32) -> int:
        """How many blocks fit on an SM. Shared memory is granted by 128 bytes, and registers by 8 a thread."""
        by_shared = self.shared_bytes_per_sm // (round_up(shared_bytes, 128) + RESERVED_SHARED_BYTES)
        by_registers = REGISTERS_PER_SM // (round_up(registers, 8) * threads)
        return min(by_shared, by_registers, self.threads_per_sm // threads, self.blocks_per_sm)

    def shared_bytes_to_admit(self, blocks: int) -> int:
        """The request that lets `blocks` blocks share an SM, and no more."""
        return self.shared_bytes_per_sm // blocks // 128 * 128 - RESERVED_SHARED_BYTES


H100 = Gpu("H100", (9, 0), 132, 3.35e12, 50 * 2**20)
KNOWN_GPUS = {
    "h100": H100,
    "h200": Gpu("H200", (9, 0), 132, 4.8e12, 60 * 2**20),
    "gb200": Gpu("GB200", (10, 0), 152, 8e12, 126 * 2**20),
}


def gpu_named(name: str) -> Gpu:
    if name.lower() not in KNOWN_GPUS:
        raise ValueError(f"unknown GPU {name!r}: choose from {', '.join(KNOWN_GPUS)}")
    return KNOWN_GPUS[name.lower()]


def require_tma(gpu: Gpu) -> None:
    if not gpu.has_tma:
        raise Unsupported("{} has compute capability {}.{}, and TMA needs 9.0".format(gpu.name, *gpu.capability))

"""Finds a fault of the assembler in a cubin. ptxas 12.8 to 13.2 have it, at the least.

It joins `a && b` and `a || b`, of float64 comparisons, into one PLOP3 with two truth tables and two results. To save
registers it may then repeat that instruction before each use, and every copy gives the first result.
"""

import numpy as np

PLOP3, NO_RESULT = 0x81C, 7
SPARE_NO_REGISTERS = "--ptxas-options=--minnctapersm=1"  # so that it has no reason to repeat


def has_lost_a_result(cubin: bytes, capability: tuple[int, int]) -> bool:
    """Whether some PLOP3 has a second truth table, and no place for its result."""
    low, high = np.frombuffer(cubin, "<u8", len(cubin) // 16 * 2).astype(np.int64).reshape(-1, 2).T
    first, second = high & 7 | (high >> 8 & 31) << 3, low >> 16 & 255
    unused = (first >> 4 | first << 4) & 255 if capability >= (10, 0) else 0  # what stands for no table
    is_plop3 = (low & 0xFFF == PLOP3) & (low >> 24 == 0)
    return bool((is_plop3 & (high >> 20 & 7 == NO_RESULT) & (second != 0) & (second != unused)).any())

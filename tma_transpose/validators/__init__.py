"""Checks for the faults that TMA does not report. None needs a GPU. docs/validators.md says what each promises."""

from tma_transpose.validators.alignment import check_tensor_map, check_tma_alignment, tma_aligned_size
from tma_transpose.validators.bank_conflicts import bank_conflict_ways, bank_map, check_bank_conflicts
from tma_transpose.validators.broadcast_interference import check_broadcast_interference
from tma_transpose.validators.plans import validate
from tma_transpose.validators.shared_memory import check_shared_memory

__all__ = [
    "bank_conflict_ways",
    "bank_map",
    "check_bank_conflicts",
    "check_broadcast_interference",
    "check_shared_memory",
    "check_tensor_map",
    "check_tma_alignment",
    "tma_aligned_size",
    "validate",
]

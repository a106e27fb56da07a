"""Counts the passes that shared memory's 32 banks need for each access of a plan."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tma_transpose.errors import ValidationError
from tma_transpose.planning.gpu import LINE_BYTES, WARP, WORD_BYTES
from tma_transpose.planning.plan import Kernel, Plan, SharedAccess

BANKS = 32


@dataclass(frozen=True)
class AccessCost:
    name: str
    is_write: bool
    width: int
    ways: int  # of its worst phase; 1 is clean
    wavefronts: int  # passes through the banks in one block, as Nsight Compute counts them


def _reads_in_pairs(access: SharedAccess) -> bool:
    """Where neighbouring lanes read the same address, a phase serves twice as many."""
    return not access.is_write and np.array_equal(access.addresses[:, ::2], access.addresses[:, 1::2])


def phase_ways(access: SharedAccess) -> NDArray[np.int64]:
    """[execution, phase]. A phase serves 128 bytes: 32 lanes, or 16 of 8 bytes, or 8 of 16 bytes."""
    lanes = min(LINE_BYTES // access.width * (1 + _reads_in_pairs(access)), WARP)
    # A wide access is aligned, so two lanes that meet in one bank meet in all of theirs: the first word decides.
    words = np.sort(access.addresses.reshape(-1, lanes) // WORD_BYTES, axis=1)
    is_new = np.diff(words, axis=1, prepend=-1) > 0  # lanes that share a word share its pass; idle lanes are -1
    counts = np.zeros((len(words), BANKS), dtype=np.int64)
    np.add.at(counts, (np.arange(len(words))[:, None], words % BANKS), is_new)
    return np.asarray(counts.max(axis=1)).reshape(-1, WARP // lanes)


@lru_cache(maxsize=1024)
def access_costs(kernel: Kernel) -> tuple[AccessCost, ...]:
    counted = ((access, phase_ways(access)) for access in kernel.shared_accesses())
    return tuple(AccessCost(a.name, a.is_write, a.width, int(ways.max()), int(ways.sum())) for a, ways in counted)


def _costs(plan: Plan) -> list[AccessCost]:
    return [cost for one in plan.passes for cost in access_costs(one.kernel)]


def bank_conflict_ways(plan: Plan) -> int:
    """The worst access, over all warps and loop iterations. 1 is clean.

    >>> plan = tt.explain(lambda x: x.T.contiguous(), [torch.empty(4096, 4096, device="meta")]).plan
    >>> tt.validators.bank_conflict_ways(plan)
    1
    """
    return max((cost.ways for cost in _costs(plan)), default=1)


def check_bank_conflicts(plan: Plan, max_ways: int = 1) -> None:
    """Raises if some access conflicts more ways than that.

    >>> params = tt.TransposeParams(interleave_rows=False)
    >>> plan = tt.explain(lambda x: x.T.contiguous(), [torch.empty(4096, 4096, device="meta")], params).plan
    >>> tt.validators.check_bank_conflicts(plan)
    Traceback (most recent call last):
    tma_transpose.errors.ValidationError: ... conflict 4 ways, and the limit is 1
    """
    for cost in _costs(plan):
        if cost.ways > max_ways:
            raise ValidationError(
                f"{cost.name}: its {cost.width}-byte shared {'writes' if cost.is_write else 'reads'} "
                f"conflict {cost.ways} ways, and the limit is {max_ways}"
            )


def bank_map(plan: Plan) -> str:
    """Draws the worst phase of each access: a column for each bank, a row for each pass, and lanes in the cells.

    >>> plan = tt.explain(lambda x: x.T.contiguous(), [torch.empty(4096, 4096, device="meta")]).plan
    >>> print(tt.validators.bank_map(plan))
    input 0...
    bank      0  1  2  3...
    """
    drawings = []
    for access in plan.kernel.shared_accesses():
        ways = phase_ways(access)
        execution, phase = np.unravel_index(ways.argmax(), ways.shape)
        lanes = WARP // ways.shape[1]
        owners: list[dict[int, int]] = [{} for _ in range(BANKS)]
        for lane in range(phase * lanes, (phase + 1) * lanes):
            if (address := access.addresses[execution, lane]) >= 0:
                for word in range(address // WORD_BYTES, (address + access.width - 1) // WORD_BYTES + 1):
                    owners[word % BANKS].setdefault(word, lane)
        columns = [[*bank.values(), *["."] * (ways.max() - len(bank))] for bank in owners]
        rows = {"bank": range(BANKS), **{f"pass {n}": row for n, row in enumerate(zip(*columns, strict=True), 1)}}
        drawings.append(f"{access.name}, {access.width}-byte {'writes' if access.is_write else 'reads'}")
        drawings += [f"{label:8}" + "".join(f"{cell:>3}" for cell in row) for label, row in rows.items()]
    return "\n".join(drawings) or "no shared-memory accesses"

"""What each thing that a kernel does costs.

A candidate's price is the sum of its amounts times these, and the unit is a copy's time. Only differences between the
prices for one problem mean anything.
"""

import json
import math
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tma_transpose.planning.gpu import Gpu

VARIABLE = "TMA_TRANSPOSE_COSTS"
FORMAT_VERSION = 1
Costs = Mapping[str, float]

# A fit to a sweep on an H100, which docs/scheduler.md describes. "small" is of tensors that fit in L2.
FITTED: Costs = {
    # The tile kernel's rows.
    "short_row": 0.12,  # of an input, for what it lacks of 256 bytes
    "short_store": 0.0625,  # likewise of an output, where stores are most of the traffic. Otherwise L2 joins them.
    "split_row": 4.11,  # of an input, where it starts within a cache line
    "odd_row": 0.518,  # more, where that is within a sector
    "small_row": 11.6,  # of any input, since each request's latency shows
    "cut_row": 18.1,  # of an output, where it starts within a sector
    "cut_box": 0.1,  # more, for a TMA store of such rows behind plain loads
    # What keeps its SM busy, beyond what the memory's pace leaves room for.
    "box_row": 0.7,
    "plain_load": 1.23,
    "plain_store": 0.614,  # for each sector
    "issue": 0.255,
    "idle_issue": 0.279,  # more, where tiles are partly empty
    # Its threads.
    "thread": 1.55,  # one thread's arithmetic, with which the last wave ends
    "queued_load": 0.0279,
    "queued_load_issue": 0.00625,  # more, where there is no time to make up for the wait
    "thin_thread": 0.0596,  # too few bytes to repay its start
    # Its blocks.
    "registers": 0.0269,  # no TMA, or windows, for whose loads the block must wait all the same
    "loads_across_a_box": 0.1,  # plain ones along the swizzled side, which are short
    "tma_store": 0.0932,  # waiting for one
    "thin_tile": 0.0383,
    "held_byte": 6.21e-7,
    "small_held_byte": 3.28e-6,
    "small_second_wave": 0.994,
    "drain": 0.28,  # of the time of one block on each SM
    # The run kernel's runs, as bytes of further traffic.
    "load": 0.405,
    "split_load": 12,  # where it starts within a cache line, or the tensor is small
    "store": 0.269,
    "shift": 5.19,  # more, where its stores start within a sector
    "split_sector": 12.6,  # more again, where no halo lets it store whole sectors
    "cut": 27.9,  # for each row of the output whose ends are stored element by element
    "small_bulk_copy": 3.18,
    "small_kept_input": 0.152,  # loads that cannot take evict_first
    # Its gather.
    "gather": 0.0457,  # on a large tensor, against a tile kernel
    "gather_busy": 0.0385,  # more, for the share of the time that it takes
    "gather_issue": 0.591,  # as "issue"
    "gather_block": 1.15,  # one block's instructions, with which the last wave ends
    "gather_thread": 7.14,  # as "thread", on a small tensor
    "conflict": 0.357,  # of shared memory's time beyond its share, in a tile kernel too. Other blocks load meanwhile.
    # Its blocks: starting one, and holding each byte of its tile. The sum is least at 8 KB.
    "block": 89.4,
    "tile_byte": 1.28e-6,
    "idle_thread": 0.242,  # at one byte an element; wider elements leave more time to spare
    "halo": 0.173,  # likewise. L2 serves most of those rows, so they cost only instructions.
    "last_wave": 0.122,  # as "drain"
}


def costs_of(gpu: Gpu) -> Costs:
    """Those of the file that the variable names, if it is of this card."""
    if not (path := os.environ.get(VARIABLE)):
        return FITTED
    name, costs = _read(Path(path))
    return costs if is_same_card(name, gpu.name) else FITTED


def is_same_card(name: str, other: str) -> bool:
    """`explain` has short names: its GB200 is the driver's NVIDIA GB200."""
    return name == other or name in other.split() or other in name.split()


def price_of(amounts: Mapping[str, float], costs: Costs) -> float:
    return sum(costs[name] * amount for name, amount in amounts.items())


def write_costs(path: Path, gpu: str, costs: Costs) -> None:
    with path.open("x") as file:
        json.dump({"format_version": FORMAT_VERSION, "gpu": gpu, "costs": dict(costs)}, file, indent=2)


@cache
def _read(path: Path) -> tuple[str, Costs]:
    try:
        match json.loads(path.read_bytes()):
            case {"format_version": version, "gpu": str(gpu), "costs": dict(costs)} if version == FORMAT_VERSION:
                pass
            case _:
                raise ValueError(f"it needs format_version {FORMAT_VERSION}, gpu and costs")
        for name, cost in costs.items():
            if name not in FITTED:
                raise ValueError(f"{name!r} is not among {', '.join(FITTED)}")
            if type(cost) not in (int, float) or not 0 <= cost < math.inf:
                raise ValueError(f"{name} is {cost!r}, and must be a finite number of at least 0")
    except (OSError, ValueError) as error:
        raise ValueError(f"{VARIABLE} names {path}, which is no file of costs: {error}") from error
    return gpu, {**FITTED, **costs}

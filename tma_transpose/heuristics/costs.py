"""What each thing that a run kernel does costs. A tile's price is the sum of its amounts times these."""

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

# A fit to a sweep on an H100, which docs/performance.md describes.
FITTED: Costs = {
    # A run, as bytes of further traffic.
    "load": 0.5,
    "split_load": 13,  # where it starts within a cache line, or the tensor is small and each request's latency shows
    "store": 0.7,
    "shift": 3.1,  # more, where its stores start within a sector
    "split_sector": 19,  # more again, where no halo lets it store whole sectors
    "cut": 22,  # for each row of the output whose ends are stored element by element
    # A block, as a share of the time: starting it, and holding each byte of its tile. The sum is least at 8 KB.
    "block": 84,
    "tile_byte": 1.3e-6,
    "small_tile_element": 9.5e-6,  # more, where there are too few waves for loads to overlap a long gather
    "idle_thread": 0.07,  # at one byte an element; wider elements leave more time to spare
    "halo": 0.29,  # likewise. L2 serves most of those rows, so they cost only instructions.
    "small_halo": 0.38,  # more, where neighbouring blocks start together and each fetches those rows itself
    "last_wave": 0.15,  # of the time of one block on each SM, during which the GPU drains
    "conflict": 0.22,  # of the time that the gather takes beyond its share, since other blocks load meanwhile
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

"""Refits the run kernel's costs to the times in a sweep's file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from numpy.typing import NDArray

from tma_transpose.errors import Unsupported
from tma_transpose.heuristics.costs import FITTED, VARIABLE, Costs, is_same_card, write_costs
from tma_transpose.heuristics.prices import amounts_of
from tma_transpose.perf import options
from tma_transpose.perf.operations import OPERATIONS
from tma_transpose.perf.sweep import IDENTITY
from tma_transpose.perf.tables import read_results, show
from tma_transpose.perf.workloads import parse_workload
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import KNOWN_GPUS, Gpu, gpu_named
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.targets import analyze_target

TILE_FIELDS = {"method", "tile_size1", "tile_size2"}
# A tile at half the best one's speed is never chosen, and its large error would outweigh the close calls.
MAX_SLOWDOWN = 1.5
# Doubling a cost counts as much as this error in one tile's price. So a cost stays where the sweep says nothing of it.
STIFFNESS = 0.01
ROUNDS = 2000


@dataclass(frozen=True)
class Tiles:
    """One workload's."""

    amounts: NDArray[np.float64]  # [tile, cost]
    times: NDArray[np.float64]  # over a copy's


def timed_tiles(table: pd.DataFrame, gpu: Gpu) -> list[Tiles]:
    """Of the points that set only the tile. A workload needs two."""
    found = []
    for _, rows in table[table["method"] == "runs"].dropna(subset="share_of_copy").groupby(IDENTITY, sort=False):
        workload = parse_workload(*rows.iloc[0][["shape", "dims", "dtype", "op"]])
        problem = analyze_target(OPERATIONS[workload.op].ours(workload.dims), workload.inputs("meta"))[0].problem
        times: dict[RunKernel, list[float]] = {}
        for row in (row for row in rows.itertuples() if json.loads(row.point).keys() <= TILE_FIELDS):
            params = TransposeParams(method="runs", tile_size1=int(row.tile_size1), tile_size2=int(row.tile_size2))
            kernel = make_plan(problem, gpu, params).kernel
            assert isinstance(kernel, RunKernel)
            times.setdefault(kernel, []).append(100 / row.share_of_copy)
        if len(times) > 1:
            amounts = [list(amounts_of(problem, gpu, kernel).values()) for kernel in times]
            found.append(Tiles(np.array(amounts), np.array([np.mean(repeats) for repeats in times.values()])))
    return found


def fitted(workloads: list[Tiles]) -> Costs:
    """Least squares, with no cost below 0. Only differences within a workload count, since only they decide."""
    shipped = np.array(list(FITTED.values()))
    close = [(tiles, tiles.times <= MAX_SLOWDOWN * tiles.times.min()) for tiles in workloads]
    prices = np.vstack([tiles.amounts[kept] - tiles.amounts[kept].mean(0) for tiles, kept in close]) * shipped
    times = np.hstack([tiles.times[kept] - tiles.times[kept].mean() for tiles, kept in close])
    gram, pull = prices.T @ prices + STIFFNESS**2 * np.eye(len(shipped)), prices.T @ times + STIFFNESS**2
    factors = np.ones(len(shipped))
    for place in list(range(len(shipped))) * ROUNDS:
        factors[place] = max(factors[place] + (pull[place] - gram[place] @ factors) / gram[place, place], 0)
    return {name: float(f"{cost:.3g}") for name, cost in zip(FITTED, factors * shipped, strict=True)}


def loss(workloads: list[Tiles], costs: Costs) -> float:
    """The share by which the cheapest tile is slower than the fastest, on average."""
    vector = np.array([costs[name] for name in FITTED])
    ratios = [tiles.times[(tiles.amounts @ vector).argmin()] / tiles.times.min() for tiles in workloads]
    return float(np.mean(ratios)) - 1


def fit_costs(
    sweep: Annotated[Path, typer.Argument(help="A file of `tma-transpose sweep`, over the run kernel's tiles.")],
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("costs.json"),
    gpu: Annotated[str | None, typer.Option(help="h100, h200 or gb200. By default, the sweep's card.")] = None,
) -> None:
    """Fit the costs by which the run kernel's tile is chosen."""
    with options.plain_errors():
        if output.exists():
            raise ValueError(f"{output} exists. Choose another --output.")
        table = read_results(sweep)
        if "point" not in table:
            raise ValueError(f"{sweep} holds a benchmark, not a sweep")
        name = table["gpu"].iloc[0]
        workloads = timed_tiles(table, gpu_named(gpu) if gpu else _card_named(name))
        if not workloads:
            raise ValueError(
                f"{sweep} has no workload with two timed tiles of the run kernel. On a GPU, sweep "
                "--param method=runs with several values of tile_size1 and tile_size2."
            )
        costs = fitted(workloads)
        write_costs(output, name, costs)
    rows = [(cost, f"{FITTED[cost]:.3g}", f"{costs[cost]:.3g}") for cost in FITTED]
    rows.append(("chosen tile behind the best", f"{loss(workloads, FITTED):.1%}", f"{loss(workloads, costs):.1%}"))
    show(pd.DataFrame(rows, columns=["cost", "shipped", "fitted"]), f"{len(workloads)} workloads on {name}")
    typer.echo(f"Wrote {output}. To use it, set {VARIABLE}={output.resolve()}")


def _card_named(name: str) -> Gpu:
    try:
        cards = [options.current_gpu(), *KNOWN_GPUS.values()]
    except Unsupported:
        cards = list(KNOWN_GPUS.values())
    if card := next((card for card in cards if is_same_card(card.name, name)), None):
        return card
    raise ValueError(f"the sweep is of the {name}. Run this beside that card, or name the nearest with --gpu.")

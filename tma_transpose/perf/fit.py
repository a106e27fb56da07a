"""perf/fit_costs.py: refits the heuristic's costs to the times in a sweep's file."""

import json
from pathlib import Path
from statistics import mean
from typing import Annotated

import pandas as pd
import typer

from tma_transpose.errors import Unsupported
from tma_transpose.heuristics.costs import FITTED, VARIABLE, is_same_card, write_costs
from tma_transpose.perf import options
from tma_transpose.perf.fitting import Timed, fitted, loss
from tma_transpose.perf.sweep import IDENTITY
from tma_transpose.perf.tables import read_results, show
from tma_transpose.perf.workloads import parse_workload
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import KNOWN_GPUS, Gpu, gpu_named
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Kernel, Plan
from tma_transpose.targets import analyze_target

TILE_FIELDS = {"method", "tile_size1", "tile_size2"}


def timed_candidates(table: pd.DataFrame, gpu: Gpu) -> list[Timed]:
    """Of the points that set only the method and the tile. A workload needs two."""
    found = []
    for _, rows in table[table["method"] != "blocks"].dropna(subset="share_of_copy").groupby(IDENTITY, sort=False):
        workload = parse_workload(*rows.iloc[0][["shape", "dims", "dtype", "op"]])
        problem = analyze_target(workload.operation.ours(workload.dims), workload.inputs("meta"))[0].problem
        plans: dict[Kernel, Plan] = {}
        times: dict[Kernel, list[float]] = {}
        for row in (row for row in rows.itertuples() if json.loads(row.point).keys() <= TILE_FIELDS):
            params = TransposeParams(method=row.method, tile_size1=int(row.tile_size1), tile_size2=int(row.tile_size2))
            plan = make_plan(problem, gpu, params)
            plans[plan.kernel] = plan
            times.setdefault(plan.kernel, []).append(100 / row.share_of_copy)
        if len(plans) > 1:
            found.append(Timed.of(list(plans.values()), [mean(repeats) for repeats in times.values()]))
    return found


def fit_costs(
    sweep: Annotated[Path, typer.Argument(help="A file of `tma-transpose sweep`, over methods and tiles.")],
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("costs.json"),
    gpu: Annotated[str | None, typer.Option(help="h100, h200 or gb200. By default, the sweep's card.")] = None,
) -> None:
    """Fit the costs by which the method and the tile are chosen."""
    with options.plain_errors():
        if output.exists():
            raise ValueError(f"{output} exists. Choose another --output.")
        table = read_results(sweep)
        if "point" not in table:
            raise ValueError(f"{sweep} holds a benchmark, not a sweep")
        name = table["gpu"].iloc[0]
        workloads = timed_candidates(table, gpu_named(gpu) if gpu else _card_named(name))
        if not workloads:
            raise ValueError(
                f"{sweep} has no workload with two timed tiles. On a GPU, sweep "
                "several values of method, tile_size1 and tile_size2."
            )
        costs = fitted(workloads)
        write_costs(output, name, costs)
    rows = [(cost, f"{FITTED[cost]:.3g}", f"{costs[cost]:.3g}") for cost in FITTED]
    rows.append(("choice behind the best", f"{loss(workloads, FITTED):.1%}", f"{loss(workloads, costs):.1%}"))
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

"""`tma-transpose bench`."""

from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer
from rich.progress import track

from tma_transpose.perf import options
from tma_transpose.perf.bench import measure, prepare, shares, spread
from tma_transpose.perf.candidates import CANDIDATES, NEED_NVFUSER, OURS
from tma_transpose.perf.overheads import measure_overheads
from tma_transpose.perf.plots import plot_bench
from tma_transpose.perf.tables import show, write_results
from tma_transpose.perf.training_step import measure_training
from tma_transpose.perf.workloads import drawn_workloads, random_workloads, segmented_workloads

PEERS = [name for name in CANDIDATES if name != OURS]
DEFAULT_PEERS = [name for name in PEERS if name != "fuse"]


def bench(
    shape: options.Shapes = None,
    dims: options.Dims = "",
    dtype: options.Dtypes = None,
    op: options.Op = "",
    workloads: options.File = None,
    only: options.Only = None,
    random: Annotated[int, typer.Option(min=0, help="Run this many random copies of 1 MB to 1 GB instead.")] = 0,
    peer: Annotated[list[str] | None, typer.Option(help=f"Only these, among {', '.join(PEERS)}. Repeat it.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new CSV file for the results. A plot goes beside it.")] = None,
    overheads: Annotated[bool, typer.Option(help="Measure host time, the first call and memory instead.")] = False,
    training: Annotated[bool, typer.Option("--training", help="Time a training step in fp8 instead.")] = False,
    seed: Annotated[int | None, typer.Option(help="Which workloads --random draws; 0 by default.")] = None,
    fused: Annotated[bool, typer.Option("--fused", help="Give the workloads of --random arithmetic.")] = False,
    jobs: Annotated[bool, typer.Option("--jobs", help="Have --random draw pads, rolls, cats and slices.")] = False,
    segment_set: Annotated[
        bool,
        typer.Option("--segment-set", help="Time nvFuser's own benchmark with and without the flag instead."),
    ] = False,
) -> None:
    """Time our kernel and its peers, as shares of a plain copy."""
    with options.plain_errors():
        if random and (shape or workloads or only):
            raise ValueError("--random makes its own workloads, so it takes no --shape, --workloads or --only")
        if random and (dims or dtype or op):
            typer.echo("Ignored: --dims, --dtype and --op, because --random draws its own.", err=True)
        if not random and (fused or jobs or seed is not None):
            raise ValueError("--jobs, --seed and --fused describe the workloads of --random, which is not given")
        if jobs and fused:
            raise ValueError("--jobs draws its own arithmetic, so it takes no --fused")
        if segment_set and (random or shape or workloads or only or dims or dtype or op):
            raise ValueError("--segment-set makes its own workloads, so it takes no option that describes others")
        if training and (overheads or segment_set or random or shape or workloads or only or peer or output):
            raise ValueError("--training has its own layers and peers, and prints a table, so it takes no other option")
        at_random = drawn_workloads(random, seed or 0) if jobs else random_workloads(random, seed or 0, fused)
        drawn = list(segmented_workloads() if segment_set else at_random)
        peer = peer or (["flag", "nvfuser"] if segment_set else None)
        chosen = drawn or options.choose_workloads(shape, dims, dtype, op, workloads, only)
        if unknown := set(peer or ()) - set(PEERS):
            raise ValueError(f"--peer {min(unknown)} is not among {', '.join(PEERS)}")
        for path in (output, output.with_suffix(".png")) if output else ():
            if path.exists():
                raise ValueError(f"{path} exists already. Choose another --output, or move it.")
        card = options.current_gpu()
        if training:
            show(measure_training(), f"A training step on {card.name}")
            return
        if wanted := [name for name in peer or PEERS if name in NEED_NVFUSER]:
            options.say_if_left_out(", ".join(wanted))
        if overheads:
            show(measure_overheads(), f"Overheads on {card.name}")
            return
        rows: list[dict[str, Any]] = []
        for workload in track(chosen, "Timing", transient=True):
            rows += measure(workload, prepare(workload, [OURS, *(peer or DEFAULT_PEERS)]))
            if output:
                write_results(pd.DataFrame(rows), output)
        show(shares(pd.DataFrame(rows)), f"% of copy speed on {card.name}")
        if drawn:
            of = "flag" if segment_set and any(row["candidate"] == "flag" for row in rows) else OURS
            show(spread(pd.DataFrame(rows), of), f"The spread of {of}, in %")
        if output:
            plot_bench(pd.DataFrame(rows), output.with_suffix(".png"))

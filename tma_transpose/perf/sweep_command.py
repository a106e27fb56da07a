"""`tma-transpose sweep`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from tma_transpose.errors import Unsupported
from tma_transpose.perf import options
from tma_transpose.perf.plots import plot_sweep
from tma_transpose.perf.sweep import STATIC, best_points, parse_grid, run_sweep
from tma_transpose.perf.tables import show
from tma_transpose.planning.gpu import gpu_named

DEFAULT_GRID = ["tile_size1=32,64,128", "resident_blocks=4,6,8"]


def sweep(
    shape: options.Shapes = None,
    dims: options.Dims = "",
    dtype: options.Dtypes = None,
    op: options.Op = "",
    workloads: options.File = None,
    only: options.Only = None,
    param: Annotated[list[str] | None, typer.Option(help="Values to try, such as tile_size1=32,64. Repeat it.")] = None,
    output: Annotated[Path, typer.Option(help="The CSV file to write, or to resume.")] = Path("sweep.csv"),
    gpu: Annotated[str | None, typer.Option(help="Only plan and compile, for h100, h200 or gb200.")] = None,
    consumer: Annotated[bool, typer.Option(help="Time each kernel together with one that reads its output.")] = False,
    flag: options.Flag = False,
) -> None:
    """Try every combination of parameter values. Without a GPU it gives the static columns."""
    with options.plain_errors():
        points = parse_grid(param or DEFAULT_GRID)
        cases = [(workload, points) for workload in options.choose_workloads(shape, dims, dtype, op, workloads, only)]
        card, timed = gpu_named(gpu or "h100"), False
        if gpu is None:
            with contextlib.suppress(Unsupported):
                card, timed = options.current_gpu(), True
        try:
            table = run_sweep(cases, output, card, timed, consumer, flag)
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. The finished rows are in {output}, and the same command resumes.", err=True)
            raise typer.Exit(130) from None
        if table["reason"].count():
            show(table.loc[table["reason"].notna(), ["name", "point", "reason"]], "Illegal points")
        if timed:
            show(best_points(table), f"% of copy speed on {card.name}")
        else:
            legal = table.loc[table["reason"].isna(), ["name", "point", *STATIC]].convert_dtypes()
            show(legal, f"Compiled for {card.name}, and not timed")
        typer.echo(f"Wrote {', '.join(map(str, [output, *plot_sweep(table, output)]))}")
        options.say_if_left_out("the flag's kernels, which --flag sweeps")

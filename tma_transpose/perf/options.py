"""What `bench` and `sweep` share on the command line."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer

from tma_transpose.errors import KernelFault, SetupError, Unsupported
from tma_transpose.nvfuser.stack import why_no_nvfuser
from tma_transpose.perf.checking import WrongResult
from tma_transpose.perf.operations import OPERATIONS
from tma_transpose.perf.workloads import SHIPPED, Workload, parse_workload, read_workloads
from tma_transpose.planning.gpu import Gpu
from tma_transpose.runtime import launch

Shapes = Annotated[list[str] | None, typer.Option(help="A shape such as 4096,4096. Repeat it for more.")]
Dims = Annotated[str, typer.Option(help="The permutation, such as 1,0. By default the last two axes swap.")]
Dtypes = Annotated[list[str] | None, typer.Option(help="A torch dtype; bfloat16 by default. Repeat it for more.")]
Op = Annotated[str, typer.Option(help=f"One of {', '.join(OPERATIONS)}; copy by default.")]
File = Annotated[Path | None, typer.Option(help="A CSV file of workloads. By default, the shipped ones.")]
Only = Annotated[list[str] | None, typer.Option(help="Keep only this workload or group. Repeat it for more.")]
Flag = Annotated[bool, typer.Option("--flag", help="Take the kernels of nvFuser's flag, not of the PyTorch calls.")]


def choose_workloads(
    shapes: list[str] | None, dims: str, dtypes: list[str] | None, op: str, file: Path | None, only: list[str] | None
) -> list[Workload]:
    if not shapes and (dims or dtypes or op):
        raise ValueError("--dims, --dtype and --op describe a --shape, and none is given")
    pairs = itertools.product(shapes or (), dtypes or ["bfloat16"])
    workloads = [parse_workload(shape, dims, dtype, op) for shape, dtype in pairs]
    if file or not shapes:
        workloads += read_workloads(file or SHIPPED)
    known = {label for workload in workloads for label in (workload.name, workload.group)}
    if unknown := set(only or ()) - known:
        raise ValueError(f"--only {min(unknown)} is not among {', '.join(sorted(known))}")
    return [workload for workload in workloads if not only or {workload.name, workload.group} & set(only)]


def current_gpu() -> Gpu:
    if not torch.cuda.is_available():
        raise Unsupported("there is no GPU. `tma-transpose explain` and `sweep` need none")
    return launch.gpu_of(torch.device("cuda", torch.cuda.current_device()))


def say_if_left_out(what: str) -> None:
    if reason := why_no_nvfuser():
        typer.echo(f"Left out: {what}, because {reason}", err=True)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """A user's mistake gets its message, and no traceback."""
    try:
        yield
    except (ValueError, OSError, Unsupported, SetupError, KernelFault, WrongResult) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error

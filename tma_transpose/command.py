"""The `tma-transpose` command."""

from functools import partial, reduce
from typing import Annotated, Any

import torch
import typer

import tma_transpose as tt
from tma_transpose.errors import Unsupported
from tma_transpose.explanation import Explanation
from tma_transpose.nvfuser.stack import why_no_nvfuser
from tma_transpose.perf import options
from tma_transpose.perf.bench import measure, prepare
from tma_transpose.perf.bench_command import bench
from tma_transpose.perf.candidates import OURS
from tma_transpose.perf.operations import WorkloadOp
from tma_transpose.perf.sweep_command import sweep
from tma_transpose.perf.tables import own_version
from tma_transpose.perf.workloads import parse_workload
from tma_transpose.runtime import nvrtc

app = typer.Typer(no_args_is_help=True, add_completion=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"tma-transpose {own_version()}, with torch {torch.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Transposes at the speed of a copy, for PyTorch and nvFuser."""


@app.command()
def demo() -> None:
    """Schedule, validate and compile a fused transpose. With a GPU, also run, check and time it."""
    with options.plain_errors():
        workload = parse_workload("8192 8192", "1 0", "bfloat16", "add_relu")
        inputs = workload.inputs("meta")
        typer.echo("relu(x + y).T.contiguous(), on two bfloat16 tensors of 8192 x 8192\n")
        operation = workload.operation
        typer.echo(f"{_explained(operation.function(workload.dims), inputs)}\n")
        nvrtc.library()  # without which `explain` compiles nothing
        typer.echo("The validators passed it, and NVRTC compiled it.")
        options.say_if_left_out("nvFuser, with and without the flag")
        if why_no_nvfuser() is None:
            name = _explained(operation.definition(workload.dims, inputs), inputs).kernel_name
            typer.echo(f"For the flag, nvFuser scheduled the same plan, as {name}.")
        try:
            card = options.current_gpu()
        except Unsupported as reason:
            typer.echo(f"It was not run: {reason}.")
            return
        rows = measure(workload, prepare(workload, [OURS, "flag", "nvfuser", "eager"]))
        typer.echo(f"On the {card.name}, its values and strides match eager PyTorch's.\n")
        copy_speed = rows[0]["gigabytes_per_second"] / rows[0]["share_of_copy"] * 100
        for row in (*rows, {"candidate": "a copy", "gigabytes_per_second": copy_speed, "share_of_copy": 100}):
            typer.echo("{candidate:16}{gigabytes_per_second:6.0f} GB/s{share_of_copy:6.0f}%".format(**row))


def _explained(target: Any, inputs: list[Any]) -> Explanation:
    if (found := tt.explain(target, inputs)).reason:
        raise Unsupported(found.reason)
    return found


@app.command()
def explain(
    shape: Annotated[str, typer.Option(help="The inputs' shape, such as 4096,4096.")],
    dims: options.Dims = "",
    dtype: Annotated[str, typer.Option(help="A torch dtype.")] = "bfloat16",
    inputs: Annotated[int, typer.Option(min=1, help="How many inputs are summed.")] = 1,
    outputs: Annotated[int, typer.Option(min=1, help="How many different permuted outputs are written.")] = 1,
    gpu: Annotated[str, typer.Option(help="h100, h200 or gb200.")] = "h100",
    source: Annotated[bool, typer.Option("--source", help="Print the kernel's CUDA source too.")] = False,
    banks: Annotated[bool, typer.Option("--banks", help="Draw the shared-memory bank map too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
    flag: options.Flag = False,
) -> None:
    """Show the plan for a sum of inputs, written as permuted outputs. It needs no GPU."""

    def body(ops: Any, permuted: Any, *tensors: Any) -> list[Any]:
        total = reduce(ops.add, tensors)
        return [permuted(ops.add(total, place) if place else total) for place in range(outputs)]

    with options.plain_errors():
        workload = parse_workload(shape, dims, dtype)
        tensors = [x for _ in range(inputs) for x in workload.inputs("meta")]
        operation = WorkloadOp(partial(body, torch), body)
        target = operation.definition(workload.dims, tensors) if flag else operation.function(workload.dims)
        found = tt.explain(target, tensors, gpu=gpu)
        if as_json:
            typer.echo(found.to_json())
        else:
            extras = [found.bank_map()] * banks + [str(found.source)] * source if found.plan else []
            typer.echo("\n\n".join([str(found), *extras]))
        options.say_if_left_out("the flag's kernel, which --flag shows")


app.command()(bench)
app.command()(sweep)

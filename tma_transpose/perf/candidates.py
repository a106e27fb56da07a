"""Our kernel and its peers. Each builder returns the callables to time, of which the fastest counts, or none."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tma_transpose as tt
from tma_transpose.errors import Unsupported
from tma_transpose.explanation import choose_gpu
from tma_transpose.nvfuser.stack import why_no_nvfuser
from tma_transpose.perf.quantize_peers import in_torchao
from tma_transpose.perf.workloads import Workload
from tma_transpose.planner import make_plan
from tma_transpose.pytorch.permute import INTEGERS
from tma_transpose.targets import analyze_target

Run = Callable[..., Sequence[Tensor]]
OURS = "tma_transpose"
NEED_NVFUSER = ("flag", "upstream", "nvfuser")


def ours(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    """The PyTorch calls. Where they would fall back, this raises."""
    operation = workload.operation
    make_plan(analyze_target(operation.ours(workload.dims), inputs)[0].problem, choose_gpu(None, inputs))
    if operation.in_ours:
        return [operation.in_ours]
    return fused(workload, inputs) or [lambda x: [tt.permute(x, workload.dims)]]


def fused(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    return [] if workload.op == "copy" else [tt.fuse(workload.operation.ours(workload.dims), strict=True)]


def on_nvfuser(
    build: Callable[[Any, Sequence[Tensor]], Run], workload: Workload, inputs: Sequence[Tensor]
) -> list[Run]:
    """None where nvFuser is missing, or does not take the workload."""
    if why_no_nvfuser() is None:
        with contextlib.suppress(Unsupported):
            return [build(workload.operation.definition(workload.dims, inputs), inputs)]
    return []


def flagged(fd: Any, inputs: Sequence[Tensor]) -> Run:
    tt.install()
    tt.schedule(fd, inputs)  # raises where the flag would fall back
    return lambda *tensors: fd.execute(tensors, _enable_options=[OURS])


def stock(fd: Any, inputs: Sequence[Tensor]) -> Run:
    return lambda *tensors: fd.execute(tensors)


def upstream(fd: Any, inputs: Sequence[Tensor]) -> Run:
    return tt.schedule(fd, inputs, upstream_params(fd, inputs))


def upstream_params(fd: Any, inputs: Sequence[Tensor]) -> tt.TransposeParams:
    """The settings of nvFuser's pull request 6018."""
    # 64 KB in flight among 8 blocks is 64 rows. Four chunks for each of 256 threads raises that to 128.
    settings: dict[str, Any] = {"method": "tma", "tile_size1": 128, "tile_order": "input", "resident_blocks": 8}
    settings |= {"cache_policy": "normal", "interleave_rows": False, "tile_size2": 128 // inputs[0].itemsize}
    plan = make_plan(analyze_target(fd, inputs)[0].problem, choose_gpu(None, inputs), tt.TransposeParams(**settings))
    chunks = 128 * settings["tile_size2"] // plan.params.given()["elements_per_chunk"] // 256
    return tt.TransposeParams(**settings, chunks_per_thread=chunks)


def compiled(mode: str, workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    # Dynamo caches by code object, and stops compiling one that has had too many shapes.
    function = _function(workload)
    function.__code__ = function.__code__.replace()
    return [torch.compile(function, mode=mode, dynamic=False, fullgraph=True)]


def triton_tma(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    from tma_transpose.perf.triton_peer import triton_transpose

    itemsize = workload.dtype.itemsize
    is_aligned = itemsize in INTEGERS and all(size * itemsize % 16 == 0 for size in workload.shape)
    if workload.op != "copy" or workload.dims != (1, 0) or not is_aligned or workload.shape[1] > 32 * 65535:
        return []
    return [partial(triton_transpose, tile) for tile in (32, 64, 128) if tile * tile * itemsize <= 64 * 1024]


def torchao(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    run = in_torchao(inputs[0], workload.op.removeprefix("quantize_"))
    return [run] if run else []


def _function(workload: Workload) -> Run:
    return workload.operation.function(workload.dims)


CANDIDATES: dict[str, Callable[[Workload, Sequence[Tensor]], list[Run]]] = {
    OURS: ours,
    "fuse": fused,  # on a workload with arithmetic, the same kernel as OURS
    "flag": partial(on_nvfuser, flagged),
    "upstream": partial(on_nvfuser, upstream),
    "eager": lambda workload, inputs: [_function(workload)],
    "nvfuser": partial(on_nvfuser, stock),
    "compile": partial(compiled, "default"),
    "max_autotune": partial(compiled, "max-autotune-no-cudagraphs"),
    "triton": triton_tma,
    "torchao": torchao,
}

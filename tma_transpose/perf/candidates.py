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
from tma_transpose.perf.operations import OPERATIONS
from tma_transpose.perf.workloads import Workload
from tma_transpose.planner import make_plan
from tma_transpose.targets import analyze_target

Run = Callable[..., Sequence[Tensor]]
OURS = "tma_transpose"


def ours(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    """Through the flag. A copy that nvFuser cannot express, or that the flag leaves to it, goes through `permute`."""
    tt.install()
    try:
        fd = _definition(workload, inputs)
        tt.schedule(fd, inputs)  # raises where the flag would fall back
    except Unsupported:
        return fused(workload, inputs) or [lambda x: [tt.permute(x, workload.dims)]]
    return [lambda *tensors: fd.execute(tensors, _enable_options=[OURS])]


def fused(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    return [] if workload.op == "copy" else [tt.fuse(_function(workload), strict=True)]


def upstream(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    with contextlib.suppress(Unsupported):
        fd = _definition(workload, inputs)
        return [tt.schedule(fd, inputs, upstream_params(fd, inputs))]
    return []


def upstream_params(fd: Any, inputs: Sequence[Tensor]) -> tt.TransposeParams:
    """The settings of nvFuser's pull request 6018."""
    # 64 KB in flight among 8 blocks is 64 rows. Four chunks for each of 256 threads raises that to 128.
    settings: dict[str, Any] = {"method": "tma", "tile_size1": 128, "tile_order": "input", "resident_blocks": 8}
    settings |= {"cache_policy": "normal", "interleave_rows": False, "tile_size2": 128 // inputs[0].itemsize}
    plan = make_plan(analyze_target(fd, inputs)[0].problem, choose_gpu(None, inputs), tt.TransposeParams(**settings))
    chunks = 128 * settings["tile_size2"] // plan.params.given()["elements_per_chunk"] // 256
    return tt.TransposeParams(**settings, chunks_per_thread=chunks)


def stock(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    with contextlib.suppress(Unsupported):
        fd = _definition(workload, inputs)
        return [lambda *tensors: fd.execute(tensors)]
    return []


def compiled(mode: str, workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    # Dynamo caches by code object, and stops compiling one that has had too many shapes.
    function = _function(workload)
    function.__code__ = function.__code__.replace()
    return [torch.compile(function, mode=mode, dynamic=False, fullgraph=True)]


def triton_tma(workload: Workload, inputs: Sequence[Tensor]) -> list[Run]:
    from tma_transpose.perf.triton_peer import INTEGERS, triton_transpose

    itemsize = workload.dtype.itemsize
    is_aligned = itemsize in INTEGERS and all(size * itemsize % 16 == 0 for size in workload.shape)
    if workload.op != "copy" or workload.dims != (1, 0) or not is_aligned or workload.shape[1] > 32 * 65535:
        return []
    return [partial(triton_transpose, tile) for tile in (32, 64, 128) if tile * tile * itemsize <= 64 * 1024]


def _function(workload: Workload) -> Run:
    return OPERATIONS[workload.op].function(workload.dims)


def _definition(workload: Workload, inputs: Sequence[Tensor]) -> Any:
    return OPERATIONS[workload.op].definition(workload.dims, inputs)


CANDIDATES: dict[str, Callable[[Workload, Sequence[Tensor]], list[Run]]] = {
    OURS: ours,
    "fuse": fused,
    "upstream": upstream,
    "eager": lambda workload, inputs: [_function(workload)],
    "nvfuser": stock,
    "compile": partial(compiled, "default"),
    "max_autotune": partial(compiled, "max-autotune-no-cudagraphs"),
    "triton": triton_tma,
}

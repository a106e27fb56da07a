"""What a call costs besides its kernel: host time, the first call, and GPU memory."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import pandas as pd
import torch

import tma_transpose as tt
from tma_transpose.perf.candidates import CANDIDATES
from tma_transpose.perf.timing import host_seconds
from tma_transpose.perf.workloads import parse_workload

SMALL = parse_workload("512 768", "1 0", "bfloat16", "add_relu")
# A user's program. The clock starts once torch and CUDA are up, so whatever else a candidate imports is counted.
FIRST_CALL = """
import time, torch
x = torch.randn(512, 768, device="cuda", dtype=torch.bfloat16)
plain, fused = lambda x: x.T.contiguous(), lambda x: torch.relu(x + x).T.contiguous()
torch.cuda.synchronize()
start = time.perf_counter()
{}
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""
FIRST_CALLS = {
    "transpose": ("import tma_transpose as tt; tt.transpose(x)", "torch.compile(plain)(x)"),
    "fuse": ("import tma_transpose as tt; tt.fuse(fused, strict=True)(x)", "torch.compile(fused)(x)"),
}


def measure_overheads() -> pd.DataFrame:
    inputs = SMALL.inputs("cuda")
    x, names = inputs[0], ("flag", "nvfuser", "fuse", "eager")
    calls = {name: partial(run, *inputs) for name in names for run in CANDIDATES[name](SMALL, inputs)}
    copies = {"permute": lambda: tt.permute(x, (1, 0)), "contiguous": lambda: x.permute((1, 0)).contiguous()}
    host = host_seconds({**calls, **copies})
    pairs = [("flag", "stock execute", "nvfuser"), ("permute", "eager", "contiguous"), ("fuse", "eager", "eager")]
    rows = [
        (f"host time of {ours}, us", host[ours] * 1e6, against, host[theirs] * 1e6)
        for ours, against, theirs in pairs
        if ours in host
    ]
    for name, (ours, theirs) in FIRST_CALLS.items():
        rows.append((f"first call of {name}, ms", _first_call(ours) * 1e3, "torch.compile", _first_call(theirs) * 1e3))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output_bytes = sum(output.nbytes for output in calls["fuse"]())
    peak = torch.cuda.max_memory_allocated() - before
    rows.append(("peak GPU memory, KiB", peak / 1024, "the outputs", output_bytes / 1024))
    table = pd.DataFrame(rows, columns=["measure", "ours", "against", "theirs"])
    return table.assign(ratio=(table["ours"] / table["theirs"]).map("{:.2f}".format))


def _first_call(statement: str) -> float:
    """In a new process, with every cache of kernels empty."""
    with tempfile.TemporaryDirectory() as folder:
        caches = ("TMA_TRANSPOSE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        environment = os.environ | dict.fromkeys(caches, folder)
        return float(subprocess.check_output([sys.executable, "-c", FIRST_CALL.format(statement)], env=environment))

"""What a call costs besides its kernel: host time, the first call, and GPU memory."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from tma_transpose.perf.candidates import CANDIDATES
from tma_transpose.perf.host_times import calls_with_new_lengths, repeated_calls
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
EVERY_LENGTH = """
import random, torch, tma_transpose as tt
lengths = random.Random({}).sample(range(1, 4001), 4000)
tt.compile_ahead(tt.transpose, [torch.empty(1, 4096, device="cuda", dtype=torch.bfloat16)], lengths)
"""
WARM_START = """
import json
from tma_transpose.perf.host_times import first_meetings
print(json.dumps(first_meetings("cuda")))
"""


def measure_overheads() -> pd.DataFrame:
    inputs = SMALL.inputs("cuda")
    calls = {n: partial(run, *inputs) for n in ("flag", "nvfuser", "fuse") for run in CANDIDATES[n](SMALL, inputs)}
    pairs = {"flag": (calls["flag"], calls["nvfuser"])} if "flag" in calls else {}
    rows = []
    for name, pair in (pairs | repeated_calls("cuda") | calls_with_new_lengths("cuda")).items():
        against, seconds = "plain execute" if name == "flag" else "eager", host_seconds(dict(enumerate(pair)))
        rows.append((f"host time of {name}, us", seconds[0] * 1e6, against, seconds[1] * 1e6))
    for name, (our_seconds, eager_seconds) in _warm_start().items():
        rows.append((f"500 new lengths of {name}, from disk, ms", our_seconds * 1e3, "eager", eager_seconds * 1e3))
    cold, warm = _compiles()
    rows.append(("compiles for 4,000 lengths, with a warm cache", warm, "an empty one", cold))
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


def _warm_start() -> dict[str, list[float]]:
    """In the second of two processes."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TMA_TRANSPOSE_CACHE": folder}
        *_, second = (subprocess.check_output([sys.executable, "-c", WARM_START], env=environment) for _ in range(2))
    return dict(json.loads(second))


def _compiles() -> tuple[int, int]:
    """The kernels that one process writes into an empty cache, and those that a second writes, in another order."""
    written: list[set[tuple[Path, int]]] = []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TMA_TRANSPOSE_CACHE": folder}
        for seed in range(2):
            subprocess.check_call([sys.executable, "-c", EVERY_LENGTH.format(seed)], env=environment)
            written.append({(path, path.stat().st_mtime_ns) for path in Path(folder, "kernels").iterdir()})
    return len(written[0]), len(written[1] - written[0])

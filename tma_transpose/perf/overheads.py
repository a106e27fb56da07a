"""What a call costs besides its kernel: host time, the first call, and GPU memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

import tma_transpose as tt
from tma_transpose.cache_folder import cache_folder
from tma_transpose.perf.candidates import CANDIDATES, OURS
from tma_transpose.perf.timing import host_seconds
from tma_transpose.perf.workloads import parse_workload

SMALL = parse_workload("512 768", "1 0", "bfloat16", "add_relu")


def measure_overheads() -> pd.DataFrame:
    inputs = SMALL.inputs("cuda")
    x = inputs[0]
    flag, stock, fused, eager = (CANDIDATES[name](SMALL, inputs)[0] for name in (OURS, "nvfuser", "fuse", "eager"))
    host = host_seconds(
        {
            "flag": lambda: flag(*inputs),
            "stock": lambda: stock(*inputs),
            "permute": lambda: tt.permute(x, (1, 0)),
            "contiguous": lambda: x.permute((1, 0)).contiguous(),
            "fuse": lambda: fused(*inputs),
            "eager": lambda: eager(*inputs),
        }
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output_bytes = sum(output.nbytes for output in flag(*inputs))
    peak = torch.cuda.max_memory_allocated() - before
    rows = [
        ("host time of the flag, us", host["flag"] * 1e6, "stock execute", host["stock"] * 1e6),
        ("host time of permute, us", host["permute"] * 1e6, "eager", host["contiguous"] * 1e6),
        ("host time of fuse, us", host["fuse"] * 1e6, "eager", host["eager"] * 1e6),
        ("first call, ms", _first_call(OURS) * 1e3, "torch.compile", _first_call("compile") * 1e3),
        ("peak GPU memory, KiB", peak / 1024, "the outputs", output_bytes / 1024),
    ]
    table = pd.DataFrame(rows, columns=["measure", "ours", "against", "theirs"])
    return table.assign(ratio=(table["ours"] / table["theirs"]).map("{:.2f}".format))


def _first_call(candidate: str) -> float:
    """In a new process, with the patches built and every kernel cache empty."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "patches").symlink_to(cache_folder().resolve() / "patches")
        caches = ("TMA_TRANSPOSE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        environment = os.environ | dict.fromkeys(caches, folder)
        return float(subprocess.check_output([sys.executable, "-m", __name__, candidate], env=environment))


def _time_first_call(candidate: str) -> float:
    """Imports are left out for both."""
    tt.install()
    import torch._inductor.compile_fx

    inputs = SMALL.inputs("cuda")
    start = time.perf_counter()
    CANDIDATES[candidate](SMALL, inputs)[0](*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_time_first_call(sys.argv[1]))

"""What the tests share: functions, data and comparisons."""

import os
import random
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import tma_transpose as tt
from tma_transpose.command import app
from tma_transpose.ir.problem import dense_strides, span
from tma_transpose.nvfuser.stack import why_no_nvfuser
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.planning.params import TransposeParams
from tma_transpose.targets import analyze_target

ROOT = Path(__file__).parent.parent
FIRST_SEED = int(os.environ.get("TMA_TRANSPOSE_TEST_SEED", "0"))
HAS_NVFUSER = why_no_nvfuser() is None
FP8 = torch.float8_e4m3fn
ONE_OF_EACH_SIZE = [FP8, torch.bfloat16, torch.float32, torch.float64]
SETTINGS = {
    name: {"is_output_smem_transpose": name[0] == "T", "use_tma_load": name[1] == "T", "use_tma_store": name[2] == "T"}
    for name in ("FTF", "FTT", "TTT", "TFT")
}


# The first has the layout of a textbook fp8 transpose: 8 x 4 sub-tiles, with rows as TMA lays them by default.
PLAIN_ROWS = {"method": "tma", "interleave_rows": False, "lanes_along_free_side": 8, "tile_size1": 64}
CONFLICTED = [
    (FP8, PLAIN_ROWS | {"elements_per_chunk": 8, "sub_tile_width": 4, "chunks_per_thread": 8}, 8),
    (torch.bfloat16, PLAIN_ROWS | {"elements_per_chunk": 8, "sub_tile_width": 2}, 8),
    (torch.bfloat16, PLAIN_ROWS | SETTINGS["TFT"] | {"elements_per_chunk": 4, "sub_tile_width": 2}, 4),
    (torch.float32, PLAIN_ROWS | {"elements_per_chunk": 2, "sub_tile_width": 1}, 2),
    (torch.float32, PLAIN_ROWS | {"elements_per_chunk": 4, "sub_tile_width": 4}, 4),
]


def T(x, dims=None):
    """A contiguous permutation; of the last two axes by default."""
    return (x.permute(dims) if dims else x.mT).clone(memory_format=torch.contiguous_format)


def summed(n_inputs, n_outputs, shape=(1024, 1024), dtype=torch.float32):
    """A function and its meta inputs."""

    def function(*tensors):
        total = reduce(torch.add, (x.to(torch.float32 if dtype.itemsize < 4 else dtype) for x in tensors))
        return [T((total + place if place else total).to(dtype)) for place in range(n_outputs)]

    return function, [meta(*shape, dtype=dtype) for _ in range(n_inputs)]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan_of(target, inputs, gpu=H100, **params):
    return make_plan(analyze_target(target, inputs)[0].problem, gpu, TransposeParams(**params))


def random_bits(shape, dtype, device):
    """Every pattern, NaNs included."""
    *outer, inner = shape or [1]
    raw = torch.randint(
        2 if dtype == torch.bool else 256, (*outer, inner * dtype.itemsize), dtype=torch.uint8, device=device
    )
    return raw.view(dtype).view(shape) if raw.numel() else torch.empty(shape, dtype=dtype, device=device)


def bits(x):
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x).view(-1).view(torch.uint8)


def assert_identical(found, expected):
    """Bits, shape, dtype, and the strides of all axes longer than 1."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.numel():
        pairs = zip(found.shape, found.stride(), expected.stride(), strict=True)
        assert all(size == 1 or a == b for size, a, b in pairs), (found.stride(), expected.stride())
        wrong = int((bits(found) != bits(expected)).sum())
        assert wrong == 0


class Guarded:
    """A tensor amid poison: before it, after it, and in its gaps."""

    POISON, MARGIN = 0xA5, 512

    def __init__(self, shape, dtype, device, strides=None, offset=0):
        self.layout = shape, strides or dense_strides(shape), self.MARGIN + offset
        length = (span(*self.layout[:2]) + 2 * self.MARGIN + offset) * dtype.itemsize
        self.memory = torch.full((length,), self.POISON, dtype=torch.uint8, device=device)
        self.tensor = self.memory.view(dtype).as_strided(*self.layout)

    def assert_surroundings_untouched(self):
        (shape, strides, offset), size, left = self.layout, self.tensor.itemsize, self.memory.clone()
        left.as_strided((*shape, size), (*(stride * size for stride in strides), 1), offset * size).fill_(self.POISON)
        assert bool((left == self.POISON).all())


def agrees_with_eager(program, launches, **tolerances):
    """`program(wrap)` gives the same with `tt.fuse` as with no wrapper. Returns how many kernels `fuse` launched."""
    found = []
    for wrap in (lambda function, **_: function, tt.fuse):
        torch.manual_seed(0)
        random.seed(0)
        launches.clear()
        found.append(program(wrap))
    torch.testing.assert_close(found[1], found[0], **tolerances)
    return len(launches)


def require_inductor(device):
    if device != "cuda" and os.environ.get("CXX") == "no-compiler":
        pytest.skip("Inductor needs a C++ compiler")


def run_python(code, folder=ROOT, **variables):
    """In a new process, with these variables set. Returns what it printed."""
    environment = os.environ | variables
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def command(line, exit_code=0, stream="output"):
    """Runs `tma-transpose`, and returns what it printed."""
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return getattr(result, stream)


def forget_changing_sizes():
    """Dynamo notes them by file and line, which drawn functions share. A trace with symbols is far slower."""
    from torch._dynamo.pgo import reset_code_state

    reset_code_state()
